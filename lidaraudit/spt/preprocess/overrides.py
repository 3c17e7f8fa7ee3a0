"""Writes the settings of a partition as Hydra overrides, of the keys from which a config really takes them."""

from collections.abc import Iterable
from typing import Any

from lidaraudit.spt.config.training import TrainingConfig

_PARAMETERS = {
    "voxel": ("GridSampling3D", "size"),
    "knn_r": ("KNN", "r_max"),
    "ground_threshold": ("GroundElevation", "z_threshold"),
    "ground_xy_grid": ("GroundElevation", "xy_grid"),
    "pcp_regularization": ("CutPursuitPartition", "regularization"),
    "pcp_cutoff": ("CutPursuitPartition", "cutoff"),
    "graph_gap": ("RadiusHorizontalGraph", "gap"),
}


class OverrideWriter:
    """Takes the names of SPT's stock datamodule."""

    def __init__(self, config: TrainingConfig, generation: int) -> None:
        self._config, self._generation = config, generation
        self._keys = {name: f"datamodule.{name}" for name in ("xy_tiling", "pc_tiling")}

    def words(self, settings: Iterable[tuple[str, Any]]) -> list[str]:
        return [f"{self._key(name)}={hydra_value(value)}" for name, value in settings]

    def _key(self, name: str) -> str:
        from lidaraudit.spt.config.load import pre_transform_key  # Hydra is slow to load

        if name not in self._keys:
            (transform, parameter), steps = _PARAMETERS[name], self._config.pre_transform
            at = [step.name for step in steps].index(transform)
            if parameter == "z_threshold" and "threshold" in steps[at].params and parameter not in steps[at].params:
                parameter = "threshold"  # its name up to SPT 2.0
            self._keys[name] = pre_transform_key(self._config, self._generation, at, parameter)
        return self._keys[name]


def hydra_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(hydra_value, value))}]"
    return "null" if value is None else f"{value:.12g}"
