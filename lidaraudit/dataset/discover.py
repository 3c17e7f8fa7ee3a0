"""Find a dataset's tiles and clouds, from whatever paths the user gives."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from lidaraudit.config.training import TrainingConfig
from lidaraudit.dataset.files import SPLITS, DataFile, Dataset
from lidaraudit.dataset.layout import Place, absolute, cloud_place, tile_place
from lidaraudit.dataset.selection import apply_list, keep_tiling
from lidaraudit.dataset.tiles import split_id
from lidaraudit.dataset.walk import CLOUD_SUFFIXES, FOREIGN_SUFFIXES, TILE_SUFFIXES, Listing, walk
from lidaraudit.errors import AuditError
from lidaraudit.findings import Finding

_Placed = tuple[DataFile, Place | None]


@dataclass
class _Found:
    tiles: list[_Placed] = field(default_factory=list)
    clouds: list[_Placed] = field(default_factory=list)
    named: set[Path] = field(default_factory=set)
    """Clouds that count whatever the config's tiling: single files, and flat folders with no sub-tile names."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def discover(
    paths: Iterable[Path],
    *,
    config: TrainingConfig | None = None,
    hash_name: str | None = None,
    cloud_list: Path | None = None,
) -> Dataset:
    """The files at `paths`, in the order given and then by split and id. No data file is opened."""
    paths = [Path(path) for path in paths]
    found = _Found()
    for path in paths:
        if _is_folder(path):
            _add_folder(path, found)
            if config and (config.trainval or config.train_on_val) and (val := _val_beside(path)):
                _add_folder(val, found)
        else:
            _add_file(path, found)
    if not found.tiles and not found.clouds:
        causes = [f"{finding.path}: {finding.message}" for finding in found.findings[:1]] + found.notes
        raise AuditError(
            " ".join([f"No .las, .laz or .h5 file in {', '.join(map(str, paths)) or 'no path'}.", *causes])
        )

    root = _one_root(found.clouds) or next((place.root for _, place in found.tiles if place), None)
    chosen = _choose_hash(found.clouds, hash_name)
    findings = [
        finding
        for finding in dict.fromkeys(found.findings)
        if not (chosen and (place := cloud_place(finding.path)) and place.hash not in (None, chosen))
    ]
    dataset = Dataset(
        tiles=_distinct(file for file, _ in found.tiles),
        clouds=_distinct(file for file, place in found.clouds if not place or place.hash == chosen),
        root=root,
        hash=chosen,
        findings=tuple(findings),
        not_checked=tuple(dict.fromkeys(found.notes)),
    )
    if chosen and (strays := sum(1 for _, place in found.clouds if place and not place.hash)):
        dataset = dataset.noting(f"Clouds outside any hash folder were left out: {strays:,}.")
    tiled = keep_tiling(dataset, config, found.named) if config else dataset
    return apply_list(tiled, dataset.clouds, Path(cloud_list), config) if cloud_list else tiled


def discover_tiles(paths: Iterable[Path]) -> Dataset:
    """The raw tiles alone, for which it does not matter how many hash folders there are."""
    paths, found = list(paths), _Found()
    for path in paths:
        (_add_folder if _is_folder(path) else _add_file)(path, found)
    if not found.tiles:
        raise AuditError(f"No .las or .laz file in {', '.join(map(str, paths))}.")
    tiles = _distinct(file for file, _ in found.tiles)
    notes = tuple(dict.fromkeys(found.notes))
    return Dataset(tiles, root=_one_root(found.tiles), findings=tuple(found.findings), not_checked=notes)


def _is_folder(path: Path) -> bool:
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


def _add_file(path: Path, found: _Found) -> None:
    suffix = path.suffix.lower()
    if suffix not in TILE_SUFFIXES + CLOUD_SUFFIXES:
        raise AuditError(f"{path} is not a .las, .laz or .h5 file.")
    (found.tiles if suffix in TILE_SUFFIXES else found.clouds).append((DataFile(path, "train", path.stem), None))
    found.named.add(path)


def _add_folder(top: Path, found: _Found) -> None:
    listing = walk(top)
    found.findings += sorted(listing.findings, key=lambda finding: finding.path)

    clouds = _without_strays(_placed(top, listing, CLOUD_SUFFIXES, cloud_place), top, "Clouds", found)
    tiles = _without_strays(_placed(top, listing, TILE_SUFFIXES, tile_place), top, "Tiles", found)
    _one_root(tiles + clouds)
    found.tiles += tiles
    found.clouds += clouds
    if all(place is None and split_id(file.id)[0] == file.id for file, place in clouds):
        found.named.update(file.path for file, _ in clouds)
    if foreign := sum(name.lower().endswith(FOREIGN_SUFFIXES) for names in listing.files.values() for name in names):
        found.notes.append(f"PLY files in {top} were not read: {foreign:,}.")


def _val_beside(top: Path) -> Path | None:
    """The validation folder that goes with processed/train or one of its hashes, for an epoch that needs both."""
    place = cloud_place(top)
    if not place or place.split != "train" or place.below:
        return None
    train = absolute(top).parent if place.hash else absolute(top)
    val = place.root / train.parent.name / "val" / (place.hash or "")
    return val if os.path.lexists(val) else None


def _placed(
    top: Path, listing: Listing, suffixes: tuple[str, ...], locate: Callable[[Path], Place | None]
) -> list[_Placed]:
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


def _without_strays(placed: list[_Placed], top: Path, kind: str, found: _Found) -> list[_Placed]:
    """Beside a tree, a backup or an export is not training data."""
    inside = [item for item in placed if item[1]]
    if inside and (strays := [file for file, place in placed if not place]):
        found.notes.append(
            f"{kind} in {top} outside the dataset tree were left out: {len(strays):,}, such as {strays[0].path}."
        )
    return inside or placed


def _one_root(placed: list[_Placed]) -> Path | None:
    roots = {absolute(root): root for root in dict.fromkeys(place.root for _, place in placed if place)}
    if len(roots) > 1:
        raise AuditError(
            f"There are several datasets: {', '.join(sorted(map(str, roots.values())))}. Give one of them."
        )
    return next(iter(roots.values()), None)


def _choose_hash(clouds: list[_Placed], wanted: str | None) -> str | None:
    hashes: dict[str, list[DataFile]] = {}
    for file, place in clouds:
        if place and place.hash:
            hashes.setdefault(place.hash, []).append(file)
    if wanted in hashes:
        return wanted
    matches = [name for name in hashes if name.startswith(wanted or "")]
    if len(matches) == 1 or not hashes:
        return next(iter(matches), None)
    dated = sorted(((_newest(files), name) for name, files in hashes.items()), reverse=True)
    choices = "; ".join(f"{name} ({date}, {_counts(hashes[name])})" for date, name in dated)
    problem = f"--hash {wanted} does not name one hash folder" if wanted else "There are several hash folders"
    raise AuditError(f"{problem}. Choose one with --hash, newest first: {choices}.")


def _newest(files: list[DataFile]) -> str:
    newest = 0.0
    for file in files:
        with suppress(OSError):
            newest = max(newest, file.path.lstat().st_mtime)
    return f"{datetime.fromtimestamp(newest):%Y-%m-%d %H:%M}"


def _counts(files: list[DataFile]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in Counter(file.split for file in files).items())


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
