"""Compares the clouds on disk with those that the run reads.

The config's tiling and the user's own list leave some out. Others may be missing, which leaves the verdict unknown:
SPT would make those first, and they may crash it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.results.findings import LIST_FLAGS, WRITE_LIST, Finding, Unknown
from lidaraudit.spt.config.training import SPLITS, Tiling, TrainingConfig
from lidaraudit.spt.dataset.files import DataFile, Dataset, chains_run_on, clouds_by_chain, parse_cloud_id, subtile_ids
from lidaraudit.spt.dataset.layout import TILE_SUFFIXES, absolute, tile_place
from lidaraudit.wording import counted, joined

MAX_LIST_BYTES = 50_000_000
MAX_LISTED = 1_000_000
UNUSED_MARK = "!"

_NAMES_SHOWN = 3
_PREPROCESS = "let SPT finish its preprocessing with this config, then run this again"
_TileKey = tuple[str, str]
"""A cloud's source: its split, and the id of the tile that it was cut from."""


def keep_tiling(dataset: Dataset, config: TrainingConfig, exempt: Collection[Path]) -> Dataset:
    """Leave out the clouds of other tilings. SPT does not hash the tiling, so a folder keeps all that were tried."""
    tilings = {cloud.id: parse_cloud_id(cloud.id)[1] for cloud in dataset.clouds if cloud.path not in exempt}
    counts = Counter(tilings.values())
    if config.tiling is None and len(counts) == 1:  # A dataset class can fix its tiling in Python.
        return dataset
    wanted = config.tiling or Tiling()
    others = ", ".join(f"{count:,} with {tiling}" for tiling, count in counts.items() if tiling != wanted)
    if not others:
        return dataset
    clouds = tuple(cloud for cloud in dataset.clouds if cloud.path in exempt or tilings[cloud.id] == wanted)
    note = f"The config has {wanted}, so SPT does not train on these clouds, which were left out: {others}."
    return replace(dataset, clouds=clouds).noting(note)


def apply_list(dataset: Dataset, on_disk: Sequence[DataFile], path: Path, config: TrainingConfig | None) -> Dataset:
    """Make the listed clouds, in the list's order, the training clouds. They may lie under any split."""
    by_id: dict[str, DataFile] = {}
    for cloud in on_disk:
        by_id.setdefault(cloud.id, cloud)
    tiling = tiling_in_use(dataset.clouds, config)
    kept = {cloud.id for cloud in dataset.clouds}

    ids: dict[str, None] = {}
    names = _read_list(path)
    unused = frozenset(name[1:].strip() for name in names if name.startswith(UNUSED_MARK))
    for name in (name for name in names if not name.startswith(UNUSED_MARK)):
        # SPT's own lists name raw tiles, each of which stands for all its pieces.
        ids |= dict.fromkeys([name] if name in kept or parse_cloud_id(name)[0] != name else subtile_ids(name, tiling))
        if len(ids) > MAX_LISTED:
            raise AuditError(f"{path} stands for more than {MAX_LISTED:,} clouds.")
    training = [replace(by_id[name], split="train") for name in ids if name in by_id]
    if not training and not dataset.planned:
        example = f" An id is the path below the hash folder, such as {on_disk[0].id}." if on_disk else ""
        raise AuditError(f"None of the clouds that {path} lists was found.{example}")

    unmade = dict.fromkeys(cloud.id for cloud in (dataset.planned.raw_clouds if dataset.planned else ()))
    if waiting := [name for name in ids if name in unmade and name not in by_id]:
        unknown = Unknown(f"{path} lists {joined(waiting, _NAMES_SHOWN)}, with no cloud yet.", f"First {_PREPROCESS}")
        dataset = replace(dataset, unknowns=(*dataset.unknowns, unknown))
    missing = tuple(
        Finding("unreadable-file", "error", path, f"The list names {name}, but there is no {name}.h5.")
        for name in ids
        if name not in by_id and name not in unmade
    )
    others = (cloud for cloud in dataset.clouds if cloud.split != "train" and parse_cloud_id(cloud.id)[0] not in unused)
    clouds = (*training, *others)
    narrowed = replace(dataset, clouds=clouds, findings=dataset.findings + missing, listed=True, unused=unused)
    unlisted = sum(cloud.split == "train" and cloud.id not in ids for cloud in dataset.clouds)
    return narrowed.noting(f"Clouds that {path} does not list were left out: {unlisted:,}.") if unlisted else narrowed


def missing_splits(dataset: Dataset, config: TrainingConfig) -> Iterator[Unknown]:
    """The splits that the run needs and that have no cloud. Only a whole dataset tree must have them all."""
    clouds = clouds_by_chain(dataset, config)
    validation = "test clouds, which val_on_test validates on" if config.val_on_test else "validation clouds"
    if not clouds[config.main_split]:
        kind = "test" if config.prepare_only_test else "training"
        yield Unknown(f"The dataset has no {kind} clouds.", f"First {_PREPROCESS}")
    if config.prepare_only_test:
        return
    if config.validates and not clouds["val"]:
        remedy = f"If the run has no validation, add --set trainer.limit_val_batches=0. Otherwise, {_PREPROCESS}"
        yield Unknown(f"The dataset has no {validation}, so validation was not checked.", remedy)
    if config.tests and not clouds["test"] and not (config.validates and config.val_on_test):
        remedy = f"If the run has no test, add --set test=false. Otherwise, {_PREPROCESS}"
        yield Unknown("The dataset has no test clouds, so the test after training was not checked.", remedy)


def unlisted_validation(dataset: Dataset, config: TrainingConfig) -> Iterator[Unknown]:
    """A list of the training clouds must have the validation clouds too, where SPT trains on those."""
    listed = {cloud.id for cloud in dataset.clouds if cloud.split == "train"}
    trained = {c.id for c in dataset.clouds if c.split != "train" and "train" in chains_run_on(c.split, config)}
    if dataset.listed and trained and listed.isdisjoint(trained):
        setting = "train_on_val" if config.train_on_val else "trainval"
        reason = (
            f"With {setting}, SPT trains on {joined(sorted(trained), _NAMES_SHOWN)}, but the list has none of them."
        )
        yield Unknown(reason, "Add them to the list of clouds, and run this again")


def missing_tiles(
    dataset: Dataset, on_disk: Sequence[DataFile], raw_files: Sequence[DataFile], config: TrainingConfig
) -> Iterator[Unknown]:
    """The raw tiles with no cloud, apart from those that the user's list rules out."""
    sources = {(cloud.split, parse_cloud_id(cloud.id)[0]) for cloud in on_disk}
    needed = preprocessed_splits(config)
    missing = [
        tile
        for tile in without_clouds(_tiles_among(raw_files, sources), sources)
        if (tile.split in needed or may_be_any_split(tile)) and tile.id not in dataset.unused
    ]
    training = [tile for tile in missing if tile.split == "train" and not may_be_any_split(tile)]
    others = [tile for tile in missing if tile.split != "train" or may_be_any_split(tile)]
    named = dataset.listed or not dataset.named.isdisjoint(cloud.path for cloud in on_disk)
    for tiles, is_training in (([] if named else training, True), (others, False)):
        if tiles:
            names = joined((tile.path for tile in tiles), _NAMES_SHOWN)
            reason = f"{names} {'has' if len(tiles) == 1 else 'have'} no cloud yet."
            yield _with_remedy(reason, "" if is_training else tiles[0].id)


def missing_subtiles(dataset: Dataset, on_disk: Sequence[DataFile], config: TrainingConfig) -> Iterator[Unknown]:
    """The tiles that have some clouds `on_disk`, but not all those that the tiling makes."""
    needed = preprocessed_splits(config) - ({"train"} if dataset.listed else set())
    pieces: dict[_TileKey, set[str]] = defaultdict(set)
    for cloud in on_disk:
        if cloud.split in needed and (tile_id := parse_cloud_id(cloud.id)[0]) not in dataset.unused:
            pieces[cloud.split, tile_id].add(cloud.id)
    tiling = tiling_in_use(on_disk, config)
    suffixes = subtile_ids("", tiling)
    absent: dict[bool, dict[str, str]] = defaultdict(dict)
    for (split, tile_id), present in pieces.items():
        if name := next((tile_id + suffix for suffix in suffixes if tile_id + suffix not in present), ""):
            absent[split == "train"][tile_id] = f"{name}.h5"
    for is_training, names in absent.items():
        lack = f"{counted(len(names), 'tile')} {'lacks' if len(names) == 1 else 'lack'} some clouds"
        reason = f"With {tiling}, {lack}, such as {joined(names.values(), _NAMES_SHOWN)}."
        yield _with_remedy(reason, "" if is_training else next(iter(names)))


def tiling_in_use(clouds: Iterable[DataFile], config: TrainingConfig | None) -> Tiling:
    """The config's tiling, or else the one that all the clouds share."""
    tilings = {parse_cloud_id(cloud.id)[1] for cloud in clouds}
    return (config and config.tiling) or (tilings.pop() if len(tilings) == 1 else Tiling())


def preprocessed_splits(config: TrainingConfig) -> set[str]:
    """The splits that SPT preprocesses. The training split is always one, even when it trains on another."""
    return {config.main_split, *(split for split in SPLITS if chains_run_on(split, config))}


def may_be_any_split(tile: DataFile) -> bool:
    """Whether it lies in raw/ with no folder for its split."""
    place = tile_place(tile.path.parent)
    return bool(place and absolute(place.home.joinpath(*place.below)) == absolute(tile.path.parent))


def _with_remedy(reason: str, unused: str) -> Unknown:
    """`unused` is the id of a tile that a list of the training clouds alone would not rule out."""
    mark = f", and a line such as {UNUSED_MARK}{unused} for each unused tile" if unused else ""
    return Unknown(reason, f"If the run needs that, let SPT preprocess it. If not, {WRITE_LIST}{mark}", LIST_FLAGS)


def _tiles_among(files: Sequence[DataFile], sources: Collection[_TileKey]) -> list[DataFile]:
    """The raw files that are tiles: those in a known format, or else those like one that a cloud is named for."""
    if known := [file for file in files if file.path.suffix.lower() in TILE_SUFFIXES]:
        return known
    names = {_file_name(tile_id) for _, tile_id in sources}
    kinds = {(file.path.suffix, file.id.count("/")) for file in files if _file_name(file.id) in names}
    return [file for file in files if (file.path.suffix, file.id.count("/")) in kinds]


def without_clouds(tiles: Sequence[DataFile], sources: Collection[_TileKey]) -> list[DataFile]:
    """The tiles that no cloud was made from.

    A dataset class may name its clouds freely. So each source is matched by split and id, or else by id alone, or else
    by a shortened file name or a folder's name.
    """
    own = {(tile.split, tile.id) for tile in tiles}
    left = [tile for tile in tiles if (tile.split, tile.id) not in sources]
    # A dataset class may keep a tile under another split.
    elsewhere = {tile_id for split, tile_id in sources if (split, tile_id) not in own}
    left = [tile for tile in left if tile.id not in elsewhere]
    unclaimed = elsewhere - {tile.id for tile in tiles}

    by_name: dict[str, list[DataFile]] = defaultdict(list)
    by_folder: dict[str, list[DataFile]] = defaultdict(list)
    for tile in left:
        for name in _shortenings(_file_name(tile.id)):
            by_name[name].append(tile)
        for folder in tile.id.split("/")[:-1]:
            by_folder[folder].append(tile)
    claimed: set[DataFile] = set()
    for name in sorted(map(_file_name, unclaimed), key=lambda name: (-len(name), name)):
        namesakes = sorted((tile for tile in by_name[name] if tile not in claimed), key=lambda t: len(_file_name(t.id)))
        # One cloud may be made from a whole folder of files, as in ScanNet.
        whole_folder = by_folder[name] and (not namesakes or namesakes[0] in by_folder[name])
        claimed.update(by_folder[name] if whole_folder else namesakes[:1])
    renamed = not claimed and len(left) == len(tiles) == len(unclaimed)  # No name matches, but the counts do.
    return [] if renamed else [tile for tile in left if tile not in claimed]


def _file_name(tile_id: str) -> str:
    return tile_id.rpartition("/")[2]


def _shortenings(name: str) -> Iterator[str]:
    """The name cut at each separator, since `a_classified.copc` may be the tile of `a_classified` or of `a`."""
    yield name
    yield from (name[: each.start()] for each in re.finditer(r"[\W_]", name))


def _read_list(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LIST_BYTES + 1)
    except OSError as error:
        raise AuditError(f"Cannot read the cloud list {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise AuditError(f"The cloud list {path} is not text in UTF-8.") from error
    if len(text) > MAX_LIST_BYTES:
        raise AuditError(f"The cloud list {path} is larger than {MAX_LIST_BYTES:,} bytes.")
    lines = (line.strip().replace("\\", "/").removeprefix("./") for line in text.split("\n"))
    names = [re.sub(r"(?i)\.(h5|la[sz]|ply)$", "", line) for line in lines if line and not line.startswith("#")]
    if not names:
        raise AuditError(f"The cloud list {path} is empty. It should hold one id on each line.")
    return list(dict.fromkeys(names))
