"""Finds a dataset's tiles and clouds, from whatever paths the user gives."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.formats.tiles import is_ply
from lidaraudit.results.findings import Finding
from lidaraudit.spt.config.training import SPLITS, TrainingConfig
from lidaraudit.spt.dataset import layout, selection
from lidaraudit.spt.dataset.files import DataFile, Dataset, RawCloud, parse_cloud_id
from lidaraudit.spt.dataset.hashes import choose_hash
from lidaraudit.spt.dataset.layout import CLOUD_SUFFIXES, TILE_SUFFIXES, FolderListing, TreePlace, absolute, cloud_place
from lidaraudit.spt.dataset.stock import stock_ids
from lidaraudit.spt.dataset.unmade import lacks_tiles, unmade_clouds

_Placed = tuple[DataFile, TreePlace | None]
"""A file, and the place of its folder when that was reached by searching a dataset tree."""

_ANY_SUFFIX = ("",)


@dataclass
class _FoundFiles:
    """What the search of the user's paths has found so far."""

    tiles: list[_Placed] = field(default_factory=list)
    clouds: list[_Placed] = field(default_factory=list)
    named: set[Path] = field(default_factory=set)
    """The files that were named one by one."""
    untiled: set[Path] = field(default_factory=set)
    """Clouds that count whatever the config's tiling: single files, and flat folders with no sub-tile names."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _RunFiles:
    """What decides which of the clouds that were found a run reads, and which it lacks."""

    found: _FoundFiles
    raw_files: Sequence[DataFile]
    config: TrainingConfig | None
    cloud_list: Path | None
    in_tree: bool


def discover(
    paths: Iterable[Path],
    *,
    config: TrainingConfig | None = None,
    hash_name: str | None = None,
    cloud_list: Path | None = None,
    whole_run: bool = False,
    plans: bool = False,
) -> Dataset:
    """The files at `paths`, in the order given and then by split and id. No data file is opened.

    With `whole_run`, also the other clouds that the config's run reads, and what is unknown about those. With `plans`
    too, `Dataset.planned` has the clouds that the raw tiles would give.
    """
    paths = [Path(path) for path in paths]
    found = _search(paths)
    if not found.tiles and not found.clouds:
        causes = [f"{finding.path}: {finding.message}" for finding in found.findings[:1]] + found.notes
        where = ", ".join(map(str, paths)) or "no path"
        raise AuditError(" ".join([f"No .las, .laz, .ply or .h5 file in {where}.", *causes]))

    # The run may read other splits than those that were given.
    only_files = all(path in found.named for path in paths)
    trains_on_val = config and (config.trainval or config.train_on_val) and found.clouds and not only_files
    in_tree = bool(whole_run or trains_on_val) and _add_rest_of_tree(paths, found)

    # Keep the clouds of one hash folder.
    places = (cloud_place(path.parent if path in found.named else path) for path in paths)
    in_path = {place.hash for place in places if place and place.hash}
    root = _one_root(found.clouds) or next((place.root for _, place in found.tiles if place), None)
    folders = _hash_folders(found, in_path, with_files=whole_run and not hash_name)
    choice = choose_hash(folders, config, hash_name, in_path=bool(in_path) or not whole_run)
    usable = not folders or choice.name is not None
    dataset = Dataset(
        tiles=_distinct(file for file, _ in found.tiles),
        clouds=_distinct(file for file, place in found.clouds if not place or (usable and place.hash == choice.name)),
        root=None if only_files else root,
        hash=choice.name,
        findings=tuple(each for each in dict.fromkeys(found.findings) if not _in_other_hash(each.path, choice.name)),
        not_checked=tuple(dict.fromkeys(filter(None, (*found.notes, choice.note)))),
        named=frozenset(found.named),
        has_old_clouds=choice.is_new,
        unknowns=(choice.unknown,) if choice.unknown else (),
    )
    if choice.name and (strays := sum(1 for _, place in found.clouds if place and not place.hash)):
        dataset = dataset.noting(f"Clouds outside any hash folder were left out: {strays:,}.")

    # Compare them with the clouds that the run reads.
    raw_files = _raw_files(root, found) if whole_run and config else []
    run = _RunFiles(found, raw_files, config, cloud_list and Path(cloud_list), in_tree)
    if plans and (usable or choice.is_new):
        dataset = dataset.planning(_planned(dataset, run, is_new=not usable))
    chosen = _chosen(dataset, run if usable else replace(run, cloud_list=None))
    return _with_unknowns(chosen, dataset.clouds, run) if whole_run and dataset.clouds else chosen


def _chosen(dataset: Dataset, run: _RunFiles) -> Dataset:
    """The dataset without the clouds that the tiling or the user's list leave out."""
    kept = selection.keep_tiling(dataset, run.config, run.found.untiled) if run.config else dataset
    return selection.apply_list(kept, dataset.clouds, run.cloud_list, run.config) if run.cloud_list else kept


def _with_unknowns(dataset: Dataset, on_disk: Sequence[DataFile], run: _RunFiles) -> Dataset:
    if not (config := run.config):
        return dataset
    # In a tree, even the sub-tiles that are named one by one must make whole tiles.
    tiled = [c for c in on_disk if c.path not in run.found.untiled or (run.in_tree and parse_cloud_id(c.id)[0] != c.id)]
    unknowns = (
        *dataset.unknowns,
        *selection.missing_tiles(dataset, on_disk, run.raw_files, config),
        *selection.missing_subtiles(dataset, tiled, config),
        *selection.unlisted_validation(dataset, config),
        *(selection.missing_splits(dataset, config) if run.in_tree else ()),
    )
    return replace(dataset, unknowns=unknowns)


def _planned(dataset: Dataset, run: _RunFiles, *, is_new: bool) -> Dataset:
    """The run as it will be once SPT has preprocessed the raw tiles. `is_new`: it will use a new hash folder."""
    found, config, older = run.found, run.config, [file for file, _ in run.found.clouds]
    assert config
    whole = {cloud.id for cloud in dataset.clouds if cloud.path in found.untiled}  # They count whatever the tiling.
    names_clouds = not found.named.isdisjoint(cloud.path for cloud in dataset.clouds)
    tiling, needed = selection.tiling_in_use(dataset.clouds or older, config), selection.preprocessed_splits(config)
    unmade = []
    for cloud in unmade_clouds(run.raw_files, dataset.clouds, older, tiling):
        tile = cloud.tile
        is_ruled_out = names_clouds and tile.split == "train" and tile.path not in found.named
        is_needed = tile.split in needed or run.cloud_list or not dataset.root
        if is_needed and not is_ruled_out and tile.id not in whole:
            unmade.append(cloud)
    if not unmade:
        return dataset
    if is_new and (run.cloud_list or not lacks_tiles(run.raw_files, older)):
        note = "No cloud on disk was made with this config, so none was used. To use them, give --hash."
        dataset = replace(dataset, unknowns=()).noting(note)
    # The order decides the batches, so it is the one that the stored clouds will have.
    clouds = (*dataset.clouds, *unmade)
    if not found.named:
        clouds = tuple(sorted(clouds, key=lambda cloud: (SPLITS.index(cloud.split), cloud.id)))
    run = replace(run, in_tree=run.in_tree or bool(dataset.root))
    planned = _chosen(replace(dataset, clouds=clouds), run)
    needed |= {"train"} if planned.listed or not dataset.root else set()
    kept = tuple(each for each in planned.clouds if each.split in needed or not isinstance(each, RawCloud))
    planned = replace(planned, clouds=kept, earlier=() if planned.stored_clouds else tuple(older))
    # A list of the training clouds does not rule out a tile that may be in another split.
    trained = {cloud.tile for cloud in planned.raw_clouds}
    accounted = [each for each in clouds if not isinstance(each, RawCloud) or each.tile in trained]
    if guessed := {tile.path for tile in trained if tile.split == "train" and selection.may_be_any_split(tile)}:
        note = f"Raw tiles in no split's folder were taken as training tiles: {len(guessed):,}."
        planned = planned if planned.listed else planned.noting(note)
    return _with_unknowns(planned, accounted, run)


def discover_tiles(paths: Iterable[Path]) -> Dataset:
    """Find only the raw tiles, so that it does not matter how many hash folders there are."""
    paths = list(paths)
    found = _search(paths)
    if not found.tiles:
        raise AuditError(f"No .las, .laz or .ply file in {', '.join(map(str, paths))}.")
    tiles = _distinct(file for file, _ in found.tiles)
    notes = tuple(dict.fromkeys(found.notes))
    return Dataset(tiles, root=_one_root(found.tiles), findings=tuple(found.findings), not_checked=notes)


def _search(paths: list[Path]) -> _FoundFiles:
    found = _FoundFiles()
    for path in paths:
        suffix = path.suffix.lower()
        if _is_folder(path):
            _add_folder(path, found)
        elif suffix in TILE_SUFFIXES + CLOUD_SUFFIXES:
            files = found.tiles if suffix in TILE_SUFFIXES else found.clouds
            files.append((DataFile(path, "train", path.stem), None))
            found.named.add(path)
            found.untiled.add(path)
        else:
            raise AuditError(f"{path} is not a .las, .laz, .ply or .h5 file.")
    return found


def _is_folder(path: Path) -> bool:
    """A broken link to a data file counts as a file, so that it becomes a finding and not an error."""
    try:
        mode = path.stat().st_mode
    except (OSError, ValueError) as error:
        with suppress(OSError):
            if path.name.lower().endswith(TILE_SUFFIXES + CLOUD_SUFFIXES) and path.is_symlink():
                return False
        raise AuditError(f"Cannot open {path}: {getattr(error, 'strerror', error)}.") from error
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise AuditError(f"{path} is neither a file nor a folder.")
    return stat.S_ISDIR(mode)


def _add_folder(top: Path, found: _FoundFiles) -> None:
    listing = layout.walk(top)
    found.findings += sorted(listing.findings, key=lambda finding: finding.path)

    clouds = _without_strays(_placed(top, listing, CLOUD_SUFFIXES, cloud_place), top, "Clouds", found)
    tiles = _without_strays(_placed(top, listing, TILE_SUFFIXES, layout.tile_place), top, "Tiles", found)
    tiles = _without_unused_ply(tiles, clouds, top, found)
    _one_root(tiles + clouds)
    found.tiles += tiles
    found.clouds += clouds
    if all(place is None and parse_cloud_id(file.id)[0] == file.id for file, place in clouds):
        found.untiled.update(file.path for file, _ in clouds)


def _add_rest_of_tree(paths: list[Path], found: _FoundFiles) -> bool:
    """Add the other clouds of the tree that `paths` lead into. Returns whether there is such a tree."""
    places = [place for _, place in found.clouds if place]
    if found.named and not places:
        return _add_other_splits(found)
    root = _one_root(found.clouds) or _one_root(found.tiles)
    home = places[0].home if places else root and not found.clouds and _child(root, "processed")
    if home and not any(absolute(home).is_relative_to(absolute(path)) for path in paths):
        _add_folder(home, found)
    return bool(home)


def _add_other_splits(found: _FoundFiles) -> bool:
    """For training clouds that were named one by one in a tree, add the other splits of their hash."""
    places = [cloud_place(file.path.parent) for file, _ in found.clouds]
    homes = {place and (absolute(place.home), place.hash) for place in places}
    training = [each for each, place in zip(found.clouds, places, strict=True) if place and place.split == "train"]
    if len(homes) != 1 or not (place := places[0]) or not training:
        return False
    found.clouds = training  # Any others come back in their own splits.
    for split in SPLITS[1:]:
        if (folder := _child(place.home, split)) and os.path.lexists(folder / (place.hash or "")):
            _add_folder(folder / (place.hash or ""), found)
    return True


def _child(folder: Path, name: str) -> Path | None:
    """The entry of `folder` that has this name, in any letter case."""
    with suppress(OSError):
        return next((each for each in sorted(folder.iterdir()) if each.name.lower() == name), None)
    return None


def _hash_folders(found: _FoundFiles, in_path: Collection[str], *, with_files: bool) -> dict[str, list[DataFile]]:
    """The clouds of each hash that the paths name, or else of all. Files named one by one count only `with_files`."""
    folders: dict[str, list[DataFile]] = {}
    for file, place in found.clouds:
        place = place or (cloud_place(file.path.parent) if with_files and len(in_path) == 1 else None)
        if place and place.hash and (place.hash in in_path or not in_path):
            folders.setdefault(place.hash, []).append(file)
    return folders


def _in_other_hash(path: Path, chosen: str | None) -> bool:
    return bool(chosen and (place := cloud_place(path)) and place.hash not in (None, chosen))


def _raw_files(root: Path | None, found: _FoundFiles) -> list[DataFile]:
    """Every file in the tree's raw/, even if the user did not give it. With no tree, the tiles that were given."""
    raw = root and _child(root, "raw")
    if not raw:
        return list(_distinct(file for file, _ in _as_stock(found.tiles)))
    placed = _placed(raw, layout.walk(raw, _ANY_SUFFIX), _ANY_SUFFIX, layout.tile_place)
    given = {absolute(file.path): file.path for file, _ in found.tiles}  # A tile keeps the user's spelling of its path.
    placed = [(replace(file, path=given.get(absolute(file.path), file.path)), place) for file, place in placed]
    named = [each for each in found.tiles if each[0].path in found.named]
    return list(_distinct(file for file, _ in _as_stock([*placed, *named])))


def _placed(
    top: Path, listing: FolderListing, suffixes: tuple[str, ...], locate: Callable[[Path], TreePlace | None]
) -> list[_Placed]:
    """The listed files that have one of the suffixes, sorted by split and id."""
    placed: list[_Placed] = []
    for folder, names in listing.files.items():
        if not (names := [name for name in names if name.lower().endswith(suffixes)]):
            continue
        place = locate(folder)
        below = place.below if place else folder.relative_to(top).parts
        for name in names:
            file_id = "/".join((*below, name.rpartition(".")[0]))
            placed.append((DataFile(folder / name, place.split if place else "train", file_id), place))
    return sorted(placed, key=lambda item: (SPLITS.index(item[0].split), item[0].id))


def _without_strays(placed: list[_Placed], top: Path, kind: str, found: _FoundFiles) -> list[_Placed]:
    """If some files lie in a tree, leave out the others: a backup or an export beside it is not training data."""
    inside = [item for item in placed if item[1]]
    if inside and (strays := [file for file, place in placed if not place]):
        found.notes.append(
            f"{kind} in {top} outside the dataset tree were left out: {len(strays):,}, such as {strays[0].path}."
        )
    return inside or placed


def _without_unused_ply(tiles: list[_Placed], clouds: list[_Placed], top: Path, found: _FoundFiles) -> list[_Placed]:
    """PLY is also the format of meshes and of exports for viewing. Leave out those that SPT plainly does not read."""
    kept = _as_stock(tiles)
    if any(place for _, place in clouds):
        others = {file.path.with_suffix("") for file, _ in kept if not is_ply(file.path)}
        kept = [(f, at) for f, at in kept if not is_ply(f.path) or (at and f.path.with_suffix("") not in others)]
    if unused := sorted({file.path for file, _ in tiles} - {file.path for file, _ in kept}):
        left_out = f"{len(unused):,}, such as {unused[0]}"
        found.notes.append(f"PLY files in {top} that do not seem to be tiles were left out: {left_out}.")
    return kept


def _as_stock(placed: list[_Placed]) -> list[_Placed]:
    """Give the tiles of SPT's stock datasets the ids of their clouds, and leave out the PLY files beside them."""
    ids = stock_ids(file.path for file, _ in placed if is_ply(file.path))
    return [
        (replace(file, id=name), place) for file, place in placed if (name := ids.get(file.path, file.id)) is not None
    ]


def _one_root(placed: list[_Placed]) -> Path | None:
    roots = {absolute(root): root for root in dict.fromkeys(place.root for _, place in placed if place)}
    if len(roots) > 1:
        raise AuditError(
            f"There are several datasets: {', '.join(sorted(map(str, roots.values())))}. Give one of them."
        )
    return next(iter(roots.values()), None)


def _distinct(files: Iterable[DataFile]) -> tuple[DataFile, ...]:
    """Each path once. Files from different folders that would share an id take their path as the id."""
    folders: dict[Path, Path] = {}
    by_path: dict[tuple[Path, str], DataFile] = {}
    for file in files:
        parent = file.path.parent
        if parent not in folders:
            folders[parent] = absolute(parent)
        by_path.setdefault((folders[parent], file.path.name), file)
    homes = Counter(key[:2] for key in {(file.split, file.id, folder) for (folder, _), file in by_path.items()})
    return tuple(
        replace(file, id=file.path.with_suffix("").as_posix()) if homes[file.split, file.id] > 1 else file
        for file in by_path.values()
    )
