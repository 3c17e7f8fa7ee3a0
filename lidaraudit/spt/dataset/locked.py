"""Finds the tiles and clouds of a run from its lock, which says what the user's dataset class lists."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lidaraudit.results.findings import Unknown
from lidaraudit.results.lock import ListedCloud, Lock
from lidaraudit.spt.config.training import Tiling, TrainingConfig
from lidaraudit.spt.dataset import selection
from lidaraudit.spt.dataset.files import DataFile, Dataset, RawCloud, parse_cloud_id, raw_clouds
from lidaraudit.spt.dataset.layout import TILE_SUFFIXES, absolute, ancestor
from lidaraudit.wording import counted, joined

_NAMES_SHOWN = 3
_Listed = tuple[str, ListedCloud]
"""A cloud with the split that reads it."""


@dataclass(frozen=True)
class LockedPlace:
    """Where the lock's data folder is on this machine, and how much of it the user's paths name."""

    root: Path
    parts: tuple[str, ...] = ("",)
    """The start of each path below `root` that they name."""


def locked_place(lock: Lock, data_folder: Path, paths: Sequence[Path]) -> LockedPlace | None:
    """Where `paths` lead in the data folder, or in a copy of it. None when they name single files, or other data."""
    if [absolute(path) for path in paths] in ([], [absolute(data_folder)]):
        return LockedPlace(paths[0] if paths else data_folder)
    if not all(map(os.path.isdir, paths)):
        return None
    first, names = paths[0], _listed_files(lock)
    if len(paths) == 1 and _holds_any(first / absolute(data_folder).name, names):  # It is the data_dir.
        return LockedPlace(first / absolute(data_folder).name)
    for root in (ancestor(first, steps) for steps in range(len(absolute(first).parts))):
        if all(absolute(path).is_relative_to(absolute(root)) for path in paths):
            below = (absolute(path).relative_to(absolute(root)).parts for path in paths)
            parts = tuple("".join(f"{name}/" for name in each) for each in below)
            if all(_holds_any(root, [name for name in names if name.startswith(part)]) for part in parts):
                return LockedPlace(root, parts)
    return None


def locked_dataset(
    lock: Lock,
    place: LockedPlace,
    config: TrainingConfig,
    *,
    hash_name: str | None,
    cloud_list: Path | None,
    whole_run: bool,
    any_format: bool,
    plans: bool = False,
) -> Dataset:
    """As `discover`, with the lock's lists. With `any_format`, the user's own reader will read the tiles."""
    root = place.root
    listed = list(_listed(lock, config, hash_name))
    if not whole_run:
        listed = [
            (split, each) for split, each in listed if any(_is_in(place, name) for name in (each.raw, each.cloud))
        ]
    files = {(split, each): DataFile(root / each.cloud, split, each.id) for split, each in listed}
    made = {key for key, file in files.items() if os.path.lexists(file.path)}

    tiles: dict[str, DataFile] = {}
    for _, each in listed:
        if each.raw and each.raw not in tiles:
            tiles[each.raw] = DataFile(root / each.raw, each.split, parse_cloud_id(each.id)[0])
    wanted = [name for name in (*tiles, *lock.other_raw_files) if whole_run or _is_in(place, name)]
    absent = {name for name in wanted if not os.path.exists(root / name)}  # noqa: PTH110 (Path.exists can raise)
    pending = {each.raw for split, each in listed if (split, each) not in made and each.raw}
    present = [name for name in tiles if name not in absent and _is_in(place, name)]
    foreign = set() if any_format else {name for name in present if not name.lower().endswith(TILE_SUFFIXES)}

    dataset = Dataset(
        tiles=tuple(tiles[name] for name in present if name not in foreign),
        clouds=tuple(file for key, file in files.items() if key in made and (whole_run or _is_in(place, key[1].cloud))),
        root=root,
        hash=hash_name or lock.hash,
        listed=True,
        lock=lock,
        absent=tuple(
            root / name for name in wanted if name in absent and (name in pending or lock.behaviour.needs_raw_files)
        ),
        pending=frozenset(
            (root / each.raw, each.id) for split, each in listed if each.raw and (split, each) not in made
        ),
    )
    if unlisted := [name for name in _tiles_beside(root, lock) if _is_in(place, name)]:
        example = f"{len(unlisted):,}, such as {root / min(unlisted)}"
        dataset = dataset.noting(f"Tiles that this run does not list were not read: {example}.")
    if foreign:
        dataset = dataset.noting(f"Raw tiles that only your own reader knows were not scanned: {len(foreign):,}.")
    dataset = replace(dataset, unknowns=tuple(_unread(foreign & pending, root)))
    unmade = {key: file for key, file in files.items() if key not in made and whole_run}
    if plans and (raw := _raw_clouds(listed, unmade, {name: tiles[name] for name in tiles.keys() - absent}, config)):
        clouds = tuple(raw.get(key, file) for key, file in files.items() if key in made or key in raw)
        left = [file for key, file in unmade.items() if key not in raw]
        why = " Only a LAS, LAZ or PLY file that is one tile can be partitioned."
        dataset = dataset.planning(_narrowed(replace(dataset, clouds=clouds), left, cloud_list, config, why))
    return _narrowed(dataset, list(unmade.values()), cloud_list, config)


def _raw_clouds(
    listed: Sequence[_Listed], unmade: Collection[_Listed], tiles: Mapping[str, DataFile], config: TrainingConfig
) -> dict[_Listed, RawCloud]:
    """Those of the unmade clouds that are a whole raw file in a known format, or a sub-tile of one."""
    # Only the user's reader knows how it cuts several tiles from one file.
    ids = {(each.raw, parse_cloud_id(each.id)[0]) for _, each in listed}
    shared = {name for name, tile_id in ids if name and name in tiles and tile_id != tiles[name].id}
    wanted = {each.raw for _, each in unmade} - shared
    names = [name for name in tiles if name in wanted and name.lower().endswith(TILE_SUFFIXES)]
    known = {(name, cloud.id): cloud for name in names for cloud in raw_clouds(tiles[name], config.tiling or Tiling())}
    return {
        (split, each): replace(known[each.raw, each.id], split=split)
        for split, each in unmade
        if each.raw and (each.raw, each.id) in known
    }


def _narrowed(
    dataset: Dataset, unmade: Sequence[DataFile], cloud_list: Path | None, config: TrainingConfig, why: str = ""
) -> Dataset:
    """The dataset as the user's list leaves it, with an unknown for the clouds that it still lacks."""
    if cloud_list:
        dataset = selection.apply_list(dataset, dataset.clouds, cloud_list, config)
        unmade = [file for file in unmade if file.split != "train" and parse_cloud_id(file.id)[0] not in dataset.unused]
    return replace(dataset, unknowns=(*_not_preprocessed(unmade, dataset.hash, why), *dataset.unknowns))


def _listed(lock: Lock, config: TrainingConfig, hash_name: str | None) -> Iterator[_Listed]:
    for split, clouds in lock.splits.items():
        if split != "val" or not config.val_on_test:  # Then `clouds_by_chain` validates on the test clouds.
            for each in clouds:
                cloud = each.cloud.replace(f"/{lock.hash}/", f"/{hash_name}/", 1) if hash_name else each.cloud
                yield split, replace(each, cloud=cloud)


def _listed_files(lock: Lock) -> list[str]:
    clouds = (each for split in lock.splits.values() for each in split)
    return [name for each in clouds for name in (each.raw, each.cloud) if name and not name.startswith("/")]


def _tiles_beside(root: Path, lock: Lock) -> Iterator[str]:
    """The tiles that the lock does not list, in the folders of those that it does."""
    raws = {each.raw for clouds in lock.splits.values() for each in clouds if each.raw} | set(lock.other_raw_files)
    for folder in {name.rpartition("/")[0] for name in raws}:
        with suppress(OSError):
            names = (f"{folder}/{name}" for name in os.listdir(root / folder) if not name.startswith("."))  # noqa: PTH208
            yield from (name for name in names if name.lower().endswith(TILE_SUFFIXES) and name not in raws)


def _holds_any(root: Path, names: Sequence[str]) -> bool:
    homes = [f"{home}/" for home in {name.partition("/")[0] for name in names} if os.path.lexists(root / home)]
    return any(os.path.lexists(root / name) for name in names if name.startswith(tuple(homes)) or "/" not in name)


def _is_in(place: LockedPlace, name: str | None) -> bool:
    return name is not None and name.startswith(place.parts)


def _not_preprocessed(unmade: Sequence[DataFile], hash_name: str | None, why: str) -> Iterator[Unknown]:
    if names := list(dict.fromkeys(file.id for file in unmade)):
        reason = (
            f"SPT has yet to make {counted(len(names), 'cloud')} of this run, in the hash folder {hash_name}: "
            f"{joined(names, _NAMES_SHOWN)}.{why}"
        )
        yield Unknown(reason, "Let SPT finish its preprocessing, then run this again")


def _unread(names: set[str], root: Path) -> Iterator[Unknown]:
    if names:
        reason = (
            f"Only your own reader knows the format of {counted(len(names), 'raw tile')} that SPT has yet to "
            f"preprocess, such as {root / min(names)}."
        )
        yield Unknown(reason, "Pass them through that reader", needs_spt=True)
