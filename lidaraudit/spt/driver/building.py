"""Builds the user's datamodule as training does, without letting it download or preprocess anything."""

from __future__ import annotations

import importlib
import traceback
from pathlib import Path
from typing import Any

_OWN_FOLDER = str(Path(__file__).parent)
_PLUMBING = ("importlib", "hydra")


class RefusalError(Exception):
    """An error whose message is all that the user needs, with no traceback or log."""


def load_libraries(checkout: Path) -> None:
    """Read the checkout's `.env`, which may say how torch must start, and import what every datamodule needs."""
    if (checkout / ".env").is_file():
        importlib.import_module("dotenv").load_dotenv(checkout / ".env")
    importlib.import_module("pytorch_lightning")


def build_datamodule(checkout: Path, config: dict[str, Any], *, trusted: bool) -> Any:
    """A `trusted` config is resolved as in training. A case's config may be a stranger's, so it runs no code."""
    load_libraries(checkout)
    import hydra
    import pytorch_lightning as pl
    from omegaconf import OmegaConf

    if trusted:
        OmegaConf.register_new_resolver("eval", eval, replace=True)
        OmegaConf.register_new_resolver("hydra", {"runtime.cwd": str(checkout)}.get, replace=True)
    settings = OmegaConf.create(config).datamodule
    target = settings.get("_target_")
    if not isinstance(target, str):
        raise RefusalError("the config names no datamodule class. Pass --set ++datamodule._target_=CLASS")
    module, _, name = target.rpartition(".")
    if not trusted and module.partition(".")[0] not in {path.stem for path in checkout.iterdir()}:
        raise RefusalError(f"the case's datamodule, {target}, is not in the checkout")
    try:
        kind = getattr(importlib.import_module(module), name)  # Hydra's own import would hide the user's traceback.
    except Exception as error:
        raise RefusalError(f"cannot import {target}: {_one_line(error)}") from error
    if not (isinstance(kind, type) and issubclass(kind, pl.LightningDataModule)):
        raise RefusalError(f"{target} is not a LightningDataModule")
    # These would load every cloud at once, and hand the chain to the model.
    settings.merge_with({key: None for key in ("in_memory", "tta_runs") if key in settings})
    if trusted:
        datamodule = hydra.utils.instantiate(settings)
    else:
        datamodule = kind(**{key: value for key, value in settings.items() if key != "_target_"})
    for key in settings:
        name = key.replace("transforms", "transform")
        # SPT only logs a chain that it cannot build. Going on without it would pass every batch.
        if name.endswith("_transform") and getattr(datamodule, name, True) is None and settings[key]:
            raise RuntimeError(f"the datamodule could not build {key}")
    if hasattr(datamodule, "dataset_class"):
        datamodule.dataset_class._download = datamodule.dataset_class._process = lambda _: None
    datamodule.trainer = pl.Trainer(accelerator="cpu", devices=1, logger=False, enable_checkpointing=False)
    return datamodule


def describe_error(error: BaseException) -> dict[str, Any]:
    """The reply for an exception: its message, and the frames of the user's code that led to it."""
    first = error
    while first.__cause__ and (isinstance(first, RefusalError) or type(first).__module__.startswith(_PLUMBING)):
        first = first.__cause__
    frames = [
        [frame.filename, frame.lineno, frame.name, frame.line]
        for frame in traceback.extract_tb(first.__traceback__)
        if not frame.filename.startswith((_OWN_FOLDER, "<frozen"))
        and set(_PLUMBING).isdisjoint(Path(frame.filename).parts)
    ]
    if isinstance(error, RefusalError):
        return {"error": str(error), "frames": frames}
    return {"error": _one_line(first), "frames": frames, "see_log": not frames}


def _one_line(error: BaseException) -> str:
    return " ".join("".join(traceback.format_exception_only(type(error), error)).split())
