"""Read and write clouds in SPT's three HDF5 layouts."""

import io
import math
import re
import stat
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.cloud import (
    Children,
    Cloud,
    Histogram,
    Instances,
    KeyFilter,
    Layout,
    Level,
    Ragged,
    every_key,
    is_per_node,
)
from lidaraudit.results.findings import Fault

MAX_LEVELS = 16  # stock configs have 3 or 4
MAX_CLASSES = 4096  # bounds a dense histogram; the widest public label sets have a few hundred
MAX_COMPRESSION = 1100  # deflate cannot do better, so a larger claim is a false one

_CHILDREN = {Layout.SPT_2_0: ("points",), Layout.SPT_2_1: ("points",), Layout.SPT_3: ("value_0",)}
_INSTANCES = {
    Layout.SPT_2_0: ("obj", "count", "y"),
    Layout.SPT_2_1: ("0", "1", "2"),
    Layout.SPT_3: ("value_0", "value_1", "value_2"),
}
_CONTAINERS = ("_csr_", "_cluster_", "_obj_", "_instance_data_")
_BOOKKEEPING = ("_not_indexable_", "_slice_dict", "_inc_dict", "_num_graphs")


def read_cloud(path: Path, wanted: KeyFilter = every_key) -> Cloud:
    """Read the wanted keys of a cloud. Raises `UnreadableError` when it is damaged or in no known layout."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("it is not a regular file")
        with h5py.File(path, "r", locking=False) as file:
            return _CloudReader(file, status.st_size).cloud(wanted)
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise UnreadableError(_cause(error)) from error


def write_cloud(cloud: Cloud, path: Path) -> None:
    """Write a new file that the `NAG.load` of the cloud's own SPT version opens."""
    # HDF5 can crash the process when a disk fills under it, so Python does the writing.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        if cloud.layout is Layout.SPT_3:
            file.attrs["start_i_level"] = cloud.bottom
        prefix = "level" if cloud.layout is Layout.SPT_3 else "partition"
        for number, level in cloud.levels.items():
            _write_level(file.create_group(f"{prefix}_{number}"), level, cloud.layout, cloud.counts[number])
    with path.open("xb") as output:
        output.write(image.getbuffer())


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "the file is missing, or is a link to nothing"
    if isinstance(error, PermissionError):
        return "there is no permission to read it"
    if "file signature not found" in str(error):
        return "it is not an HDF5 file"
    if "truncated file" in str(error):
        return "the file is cut short"
    return f"HDF5 cannot read it: {error}"


class _CloudReader:
    """Reads one open HDF5 file, and collects the faults that SPT's loader would raise on."""

    def __init__(self, file: h5py.File, size: int) -> None:
        self.size = size
        self.layout, self.groups = _find_levels(file)
        self.faults: list[Fault] = []
        self._reading = min(self.groups), ""
        # SPT counts the levels by the entries at the root.
        names = {group.name.lstrip("/") for group in self.groups.values()}
        if "" not in names and (extra := sorted(set(_names(file)) - names)):
            self._reject(f"The root of the file holds {', '.join(extra[:3])}; it may hold only the levels.")

    def _reject(self, message: str) -> None:
        """Record a fault of the key that is being read."""
        self.faults.append(Fault(*self._reading, message))

    def cloud(self, wanted: KeyFilter) -> Cloud:
        levels: dict[int, Level] = {}
        counts, stored = {}, {}
        for number, group in self.groups.items():
            containers = self._containers(group)
            if containers.get("pos") != "":
                raise UnreadableError(f"level {number} has no positions, so the file may be half written")
            shape = self._dataset(group, "pos")[1]
            if len(shape) != 2 or shape[1] != 3:
                raise UnreadableError(f"level {number} has positions of shape {shape}, not (n, 3)")
            levels[number] = {}
            for key in (key for key in containers if wanted(number, key)):
                self._reading = number, key
                levels[number][key] = self._value(group, containers[key], key)
            counts[number], stored[number] = shape[0], frozenset(containers)
        return Cloud(self.layout, levels, counts, stored, tuple(self.faults))

    def _containers(self, group: h5py.Group) -> dict[str, str]:
        """Each key of a level, with the container that holds it ("" for a plain array)."""
        containers = {}
        for name in _names(group):
            if name in _CONTAINERS:
                containers.update(dict.fromkeys(_names(_group(group, name)), name))
            elif name not in _BOOKKEEPING:
                containers[name] = ""
        return containers

    def _value(self, level: h5py.Group, container: str, key: str) -> np.ndarray | Ragged:
        if not container:
            return self._array(level, key)
        group = _group(level, f"{container}/{key}")
        if container != "_csr_" and self.layout is Layout.SPT_3:
            if "is_index_value" in group:
                self._array(group, "is_index_value")
            else:
                self._reject(f"{key} has no is_index_value.")
        if container == "_cluster_":
            return Children(*self._lists(group, _CHILDREN[self.layout]))
        if container != "_csr_":
            return Instances(*self._lists(group, _INSTANCES[self.layout]))
        pointers, values = self._lists(group, ("columns", "values"))
        shape = self._array(group, "shape")
        if shape.dtype.kind not in "iu":
            self._reject(f"The shape of {key} is {shape.dtype}; it must be integers.")
        rows, width = (int(length) for length in shape.tolist())
        columns = values[0]
        inside = columns.dtype.kind in "iu" and (not len(columns) or 0 <= columns.min() <= columns.max() < width)
        if rows != len(pointers) - 1 or not 0 < width <= MAX_CLASSES or not inside:
            raise UnreadableError(f"{group.name} does not fit its stated shape ({rows}, {width})")
        return Histogram(pointers, values, width)

    def _lists(self, group: h5py.Group, names: tuple[str, ...]) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        pointers = self._array(group, "pointers")
        values = tuple(self._array(group, name) for name in names)
        sound = pointers.ndim == 1 and pointers.size and pointers.dtype.kind in "iu" and pointers[0] == 0
        if not sound or any(value.shape != (pointers[-1],) for value in values) or (pointers[1:] < pointers[:-1]).any():
            raise UnreadableError(f"the pointers of {group.name} do not match its entries")
        return pointers, values

    def _array(self, group: h5py.Group, name: str) -> np.ndarray:
        dataset, shape, dtype = self._dataset(group, name)
        if not dtype.isnative or not shape:
            wrong = "is big-endian; it must be little-endian" if shape else "has no axis; it needs at least one"
            self._reject(f"{_full_name(group, name).split('/', 2)[-1]} {wrong}.")
        array = np.empty(shape, dtype.newbyteorder("="))
        if array.size:
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
        return array

    def _dataset(self, group: h5py.Group, name: str) -> tuple[h5py.h5d.DatasetID, tuple[int, ...], np.dtype]:
        """A numeric dataset whose shape the file can really hold, so that reading it is safe.

        It is h5py's low-level handle: making a `Dataset` takes longer than reading most arrays.
        """
        dataset = _handle(group, name, h5py.h5d.DatasetID)
        dtype, shape = dataset.dtype, dataset.shape
        if dtype.kind not in "biuf" or dtype.itemsize > 8 or shape is None:
            raise UnreadableError(f"{_full_name(group, name)} does not hold numbers")
        claimed, held = math.prod(shape) * dtype.itemsize, min(dataset.get_storage_size(), self.size)
        if claimed > held and claimed > held * MAX_COMPRESSION * bool(dataset.get_create_plist().get_nfilters()):
            raise UnreadableError(
                f"{_full_name(group, name)} claims {claimed:,} bytes, but the file holds {held:,} for it"
            )
        return dataset, shape, dtype


def _handle(group: h5py.Group, name: str, kind: type) -> Any:
    try:
        handle = h5py.h5o.open(group.id, name.encode())
    except KeyError as error:
        raise UnreadableError(f"{_full_name(group, name)} is missing or damaged") from error
    if not isinstance(handle, kind):
        raise UnreadableError(f"{_full_name(group, name)} is not laid out as SPT writes it")
    return handle


def _group(parent: h5py.Group, name: str) -> h5py.Group:
    return h5py.Group(_handle(parent, name, h5py.h5g.GroupID))


def _names(group: h5py.Group) -> list[str]:
    names: list[bytes] = []
    group.id.links.iterate(names.append)
    return [name.decode() for name in names]


def _full_name(group: h5py.Group, name: str) -> str:
    return f"{group.name.rstrip('/')}/{name}"


def _find_levels(file: h5py.File) -> tuple[Layout, dict[int, h5py.Group]]:
    matches = [match for name in _names(file) if (match := re.fullmatch(r"(partition|level)_(\d{1,4})", name))]
    if not matches and "pos" in file:
        return Layout.SPT_3, {0: file}
    if len({match[1] for match in matches}) != 1:
        raise UnreadableError("it is in no known layout: it needs partition_<i> or level_<i> groups")
    spt3 = matches[0][1] == "level"
    groups = {int(m[2]): _group(file, m[0]) for m in sorted(matches, key=lambda m: int(m[2]))}
    first = int(file.attrs.get("start_i_level", 0)) if spt3 else 0
    if list(groups) != list(range(first, first + len(groups))) or max(groups) >= MAX_LEVELS:
        raise UnreadableError(f"its levels {list(groups)} do not count up from {first}, or pass {MAX_LEVELS - 1}")
    if spt3:
        return Layout.SPT_3, groups
    newer = any("_not_indexable_" in group or "_instance_data_" in group for group in groups.values())
    return Layout.SPT_2_1 if newer else Layout.SPT_2_0, groups


def _write_level(group: h5py.Group, level: Level, layout: Layout, nodes: int) -> None:
    for key, value in level.items():
        if isinstance(value, np.ndarray):
            group[key] = _narrow(value)
            continue
        if isinstance(value, Histogram):
            lists, names = group.create_group(f"_csr_/{key}"), ["columns", "values"]
            lists["shape"] = np.array([len(value), value.width], np.int64)
        elif isinstance(value, Children):
            lists, names = group.create_group(f"_cluster_/{key}"), list(_CHILDREN[layout])
        else:
            container = "_obj_" if layout is Layout.SPT_2_0 else "_instance_data_"
            lists, names = group.create_group(f"{container}/{key}"), list(_INSTANCES[layout])
        for name, array in zip(["pointers", *names], [value.pointers, *value.values], strict=True):
            lists[name] = _narrow(array)
        if layout is Layout.SPT_3 and not isinstance(value, Histogram):
            lists["is_index_value"] = np.array([1, 0, 0][: len(names)], np.uint8)
    if layout is not Layout.SPT_2_0:
        group["_not_indexable_"] = [
            key
            for key, value in level.items()
            if isinstance(value, Children | Instances) or not is_per_node(key, value, nodes)
        ]


def _narrow(array: np.ndarray) -> np.ndarray:
    """Integers in the smallest type that torch knows, as SPT stores them."""
    if array.dtype.kind not in "iu" or not array.size:
        return array
    low, high = int(array.min()), int(array.max())
    fits = (kind for kind in (np.uint8, np.int16, np.int32) if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)
    return array.astype(next(fits, np.int64), copy=False)
