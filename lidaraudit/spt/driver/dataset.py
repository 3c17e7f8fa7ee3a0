"""Asks the user's dataset class for its clouds and classes, and passes raw tiles through its reader."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from lidaraudit.spt.driver import behaviour
from lidaraudit.spt.driver.building import RefusalError, build_datamodule, describe_error, load_libraries
from lidaraudit.spt.driver.inputs import InputRecorder

# SPT computes these again for every id, which takes minutes for thousands of ids.
_REPEATED = ("all_base_cloud_ids", "all_cloud_ids", "cloud_ids", "raw_file_names_3d", "pre_transform_hash")
_MEASURED = ("pos", "y", "intensity", "rgb")


class IdList(list):
    """A list of ids that answers `in` at once."""

    def __init__(self, ids: Any) -> None:
        super().__init__(ids)
        self._members = set(self)

    def __contains__(self, item: object) -> bool:
        return item in self._members


class DatasetService:
    """Answers the requests about the dataset class. `prepare` and `build` come first."""

    def __init__(self, checkout: Path) -> None:
        self._checkout = checkout
        self._refusals: list[str] = []

    def prepare(self) -> dict[str, Any]:
        load_libraries(self._checkout)
        return {}

    def build(self, config: dict[str, Any]) -> dict[str, Any]:
        self._recorder = InputRecorder(self._checkout)
        self._datamodule = datamodule = build_datamodule(self._checkout, config, trusted=True)
        kind = getattr(datamodule, "dataset_class", None)
        self._recorder.add_classes(type(datamodule), kind or object)
        if check := getattr(kind, "check_cloud_ids", None):  # A failed check is reported, and must not hide the rest.
            kind.check_cloud_ids = lambda dataset: self._attempt(check, dataset)  # type: ignore[union-attr]
        datamodule.setup("fit")
        splits = {split: getattr(datamodule, f"{split}_dataset", None) for split in ("train", "val", "test")}
        self._datasets = {split: dataset for split, dataset in splits.items() if dataset is not None}
        if not self._datasets or not all(hasattr(each, "processed_paths") for each in self._datasets.values()):
            raise RefusalError("the datamodule has no train_dataset or test_dataset with processed_paths")
        return {}

    def describe(self) -> dict[str, Any]:
        """The fields of a lock that the class knows, with whole paths."""
        first = next(iter(self._datasets.values()))
        splits, required = {}, []
        loader: dict[str, Any] = {}
        for split, dataset in self._datasets.items():
            with _remembering(dataset):
                splits[split] = [_entry(dataset, path) for path in dataset.processed_paths[: len(dataset)]]
                required += [_whole(path) for path in getattr(dataset, "raw_paths", ())]
                if split == "train":
                    loader = self._attempt(behaviour.try_loader, self._datamodule) or {}
        xy_tiling, pc_tiling = getattr(first, "xy_tiling", None), getattr(first, "pc_tiling", None)
        return {
            "data_folder": _whole(getattr(first, "root", self._checkout)),
            "hash": getattr(first, "pre_transform_hash", None),
            "num_classes": _optional(first, "num_classes", int),
            "class_names": _optional(first, "class_names", lambda names: list(map(str, names))) or [],
            "stuff_classes": _optional(first, "stuff_classes", lambda ids: list(map(int, ids))) or [],
            "xy_tiling": None if xy_tiling is None else list(map(int, xy_tiling)),
            "pc_tiling": pc_tiling and int(pc_tiling),
            "gpu_bytes": behaviour.gpu_bytes(),
            "batches_per_epoch": loader.pop("batches_per_epoch", None),
            "behaviour": {
                **behaviour.try_checkout(),
                **loader,
                **{name: bool(getattr(first, name, False)) for name in ("val_mixed_in_train", "test_mixed_in_val")},
                "casts_mask": any(map(behaviour.casts_mask, self._datasets.values())),
                "needs_raw_files": behaviour.needs_raw_files(first),
            },
            "refusals": list(dict.fromkeys(self._refusals)),
            "splits": splits,
            "other_raw_files": required,
        }

    def inputs(self) -> dict[str, Any]:
        """All that the answers so far have depended on."""
        recorder = self._recorder
        return {"paths": recorder.paths(), "variables": recorder.variables, "names": list(recorder.names_in_code())}

    def sample(self, paths: list[str], split: str) -> dict[str, Any]:
        """Read small tiles, and give the size and the count of each label in each, or the error."""
        results = []
        for path in paths:
            try:
                data = self._read(path, split)
                extent = (data.pos.max(0).values - data.pos.min(0).values).tolist() if len(data.pos) else None
                labels = getattr(data, "y", None)
                counts = [] if labels is None else zip(*(each.tolist() for each in labels.unique(return_counts=True)))
                kind = None if labels is None else _type_of(labels)
                results.append({"points": len(data.pos), "extent": extent, "labels": list(counts), "type": kind})
                results[-1]["keys"] = sorted(key for key, value in _fields(data).items() if value is not None)
            except Exception as error:
                results.append(describe_error(error))
        return {"results": results}

    def read(self, path: str, split: str, folder: str) -> dict[str, Any]:
        """Read a tile, save the arrays that a scan measures in `folder`, and describe every array."""
        import numpy as np
        import torch

        data = self._read(path, split)
        if not torch.is_tensor(getattr(data, "pos", None)) or data.pos.shape[1:] != (3,):
            raise RefusalError("it gave no pos, or one that is not a tensor of shape (points, 3)")
        arrays = {}
        for key, value in _fields(data).items():
            if key != "pos_offset" and torch.is_tensor(value) and value.dim():
                bad = ~value.isfinite() if value.is_floating_point() else torch.zeros(0, dtype=torch.bool)
                rows = bad.flatten(1).any(1) if bad.dim() > 1 else bad
                arrays[key] = {"type": _type_of(value), "rows": len(value), "non_finite": int(rows.sum())}
                if key in _MEASURED:
                    np.save(Path(folder, key), value.detach().cpu().numpy())
        offset = getattr(data, "pos_offset", None)
        return {"arrays": arrays, "offset": None if offset is None else torch.as_tensor(offset).flatten().tolist()}

    def _read(self, path: str, split: str) -> Any:
        dataset = self._datasets.get(split) or next(iter(self._datasets.values()))
        return getattr(dataset, "sanitized_read_single_raw_cloud", dataset.read_single_raw_cloud)(path)

    def _attempt(self, function: Any, argument: Any) -> Any:
        """Call something that SPT calls before training, and note it if that raises."""
        try:
            return function(argument)
        except (AssertionError, ValueError) as error:
            self._refusals.append(describe_error(error)["error"])
            return None


@contextmanager
def _remembering(dataset: Any) -> Iterator[None]:
    """Make the dataset compute each of its `_REPEATED` properties only once."""
    with ExitStack() as stack:
        for name in _REPEATED:
            if isinstance(getattr(type(dataset), name, None), property):
                value = getattr(dataset, name)
                if isinstance(value, dict):
                    value = {split: IdList(ids) for split, ids in value.items()}
                stack.enter_context(mock.patch.object(type(dataset), name, value))
        yield


def _entry(dataset: Any, cloud: str) -> dict[str, Any]:
    raw = dataset.processed_to_raw_path(cloud) if hasattr(dataset, "processed_to_raw_path") else None
    return {"raw": raw and _whole(raw), "cloud": _whole(cloud)}


def _fields(data: Any) -> dict[str, Any]:
    return data.to_dict() if hasattr(data, "to_dict") else vars(data)


def _optional(dataset: Any, name: str, convert: Any) -> Any:
    with suppress(AttributeError, NotImplementedError):
        value = getattr(dataset, name)
        return None if value is None else convert(value)
    return None


def _whole(path: Any) -> str:
    return os.path.abspath(path)  # noqa: PTH100


def _type_of(tensor: Any) -> str:
    return str(tensor.dtype).replace("torch.", "")
