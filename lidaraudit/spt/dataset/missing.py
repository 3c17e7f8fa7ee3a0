"""Find the clouds that the run would read and that are not on disk. SPT makes those first, and they may crash it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from lidaraudit.results.findings import LIST_FLAGS, WRITE_LIST, Unknown
from lidaraudit.spt.config.training import Tiling, TrainingConfig
from lidaraudit.spt.dataset.files import SPLITS, DataFile, Dataset, clouds_by_stage, split_id, stages_of, subtile_ids
from lidaraudit.spt.dataset.layout import FOREIGN_SUFFIXES, TILE_SUFFIXES, absolute, tile_place
from lidaraudit.spt.dataset.selection import UNUSED_MARK
from lidaraudit.wording import counted, joined

_NAMES_SHOWN = 3
_PREPROCESS = "let SPT finish its preprocessing with this config, then run this again"

TileKey = tuple[str, str]
"""The split and the tile id of some clouds."""


def missing_splits(dataset: Dataset, config: TrainingConfig) -> Iterator[Unknown]:
    """For a dataset tree, which holds every split of its run."""
    stages = clouds_by_stage(dataset, config)
    validation = "test clouds, which val_on_test validates on" if config.val_on_test else "validation clouds"
    if not stages["train"]:
        yield Unknown("The dataset has no training clouds.", f"First {_PREPROCESS}")
    if config.validates and not stages["val"]:
        remedy = f"If the run has no validation, add --set trainer.limit_val_batches=0. Otherwise, {_PREPROCESS}"
        yield Unknown(f"The dataset has no {validation}, so validation was not checked.", remedy)
    if config.tests and not stages["test"] and not (config.validates and config.val_on_test):
        remedy = f"If the run has no test, add --set test=false. Otherwise, {_PREPROCESS}"
        yield Unknown("The dataset has no test clouds, so the test after training was not checked.", remedy)


def unlisted_validation(dataset: Dataset, config: TrainingConfig) -> Iterator[Unknown]:
    """A list of the training clouds must have the validation clouds too, where SPT trains on those."""
    listed = {cloud.id for cloud in dataset.clouds if cloud.split == "train"}
    trained = {c.id for c in dataset.clouds if c.split != "train" and "train" in stages_of(c.split, config)}
    if dataset.listed and trained and listed.isdisjoint(trained):
        setting = "train_on_val" if config.train_on_val else "trainval"
        reason = (
            f"With {setting}, SPT trains on {joined(sorted(trained), _NAMES_SHOWN)}, but the list has none of them."
        )
        yield Unknown(reason, "Add them to the list of clouds, and run this again")


def unmade_tiles(
    dataset: Dataset, on_disk: Sequence[DataFile], raw_files: Sequence[DataFile], config: TrainingConfig
) -> Iterator[Unknown]:
    """The raw tiles with no cloud, apart from those that the user's list rules out."""
    sources = {(cloud.split, split_id(cloud.id)[0]) for cloud in on_disk}
    needed = _preprocessed_splits(config)
    unmade = [
        tile
        for tile in without_clouds(tiles_among(raw_files, sources), sources)
        if tile.split in needed and tile.id not in dataset.unused
    ]
    training = [tile for tile in unmade if tile.split == "train" and not _may_be_any_split(tile)]
    others = [tile for tile in unmade if tile.split != "train" or _may_be_any_split(tile)]
    named = dataset.listed or not dataset.named.isdisjoint(cloud.path for cloud in on_disk)
    for tiles, is_training in (([] if named else training, True), (others, False)):
        if tiles:
            names = joined((tile.path for tile in tiles), _NAMES_SHOWN)
            reason = f"{names} {'has' if len(tiles) == 1 else 'have'} no cloud yet."
            yield _unknown(reason, "" if is_training else tiles[0].id)


def unmade_subtiles(dataset: Dataset, on_disk: Sequence[DataFile], config: TrainingConfig) -> Iterator[Unknown]:
    """The clouds that the config's tiling makes from the same tiles as those `on_disk`."""
    needed = _preprocessed_splits(config) - ({"train"} if dataset.listed else set())
    pieces: dict[TileKey, set[str]] = defaultdict(set)
    for cloud in on_disk:
        if cloud.split in needed and (tile_id := split_id(cloud.id)[0]) not in dataset.unused:
            pieces[cloud.split, tile_id].add(cloud.id)
    tilings = {split_id(cloud.id)[1] for cloud in on_disk}
    tiling = config.tiling or (tilings.pop() if len(tilings) == 1 else Tiling())
    suffixes = subtile_ids("", tiling)
    absent: dict[bool, dict[str, str]] = defaultdict(dict)
    for (split, tile_id), present in pieces.items():
        if name := next((tile_id + suffix for suffix in suffixes if tile_id + suffix not in present), ""):
            absent[split == "train"][tile_id] = f"{name}.h5"
    for is_training, names in absent.items():
        lack = f"{counted(len(names), 'tile')} {'lacks' if len(names) == 1 else 'lack'} some clouds"
        reason = f"With {tiling}, {lack}, such as {joined(names.values(), _NAMES_SHOWN)}."
        yield _unknown(reason, "" if is_training else next(iter(names)))


def _preprocessed_splits(config: TrainingConfig) -> set[str]:
    """SPT preprocesses the training split even where it trains on another."""
    return {"train", *(split for split in SPLITS if stages_of(split, config))}


def _may_be_any_split(tile: DataFile) -> bool:
    """It lies in raw/ with no folder for its split."""
    place = tile_place(tile.path.parent)
    return bool(place and absolute(place.home.joinpath(*place.below)) == absolute(tile.path.parent))


def _unknown(reason: str, unused: str) -> Unknown:
    """`unused` is the id of a tile that a list of the training clouds alone would not rule out."""
    mark = f", and a line such as {UNUSED_MARK}{unused} for each unused tile" if unused else ""
    return Unknown(reason, f"If the run needs that, let SPT preprocess it. If not, {WRITE_LIST}{mark}", LIST_FLAGS)


def tiles_among(files: Sequence[DataFile], sources: Collection[TileKey]) -> list[DataFile]:
    """Those in a known format, or else those with the suffix and the depth of one that a cloud is named for."""
    if known := [file for file in files if file.path.suffix.lower() in TILE_SUFFIXES + FOREIGN_SUFFIXES]:
        return known
    names = {_name(tile_id) for _, tile_id in sources}
    kinds = {(file.path.suffix, file.id.count("/")) for file in files if _name(file.id) in names}
    return [file for file in files if (file.path.suffix, file.id.count("/")) in kinds]


def without_clouds(tiles: Sequence[DataFile], sources: Collection[TileKey]) -> list[DataFile]:
    """Each source claims its tile by the first rule that finds one."""
    own = {(tile.split, tile.id) for tile in tiles}
    left = [tile for tile in tiles if (tile.split, tile.id) not in sources]
    # A dataset class may keep a tile under another split.
    elsewhere = {tile_id for split, tile_id in sources if (split, tile_id) not in own}
    left = [tile for tile in left if tile.id not in elsewhere]
    unclaimed = elsewhere - {tile.id for tile in tiles}

    by_name: dict[str, list[DataFile]] = defaultdict(list)
    by_folder: dict[str, list[DataFile]] = defaultdict(list)
    for tile in left:
        for name in _shortenings(_name(tile.id)):
            by_name[name].append(tile)
        for folder in tile.id.split("/")[:-1]:
            by_folder[folder].append(tile)
    claimed: set[DataFile] = set()
    for name in sorted(map(_name, unclaimed), key=lambda name: (-len(name), name)):
        namesakes = sorted((tile for tile in by_name[name] if tile not in claimed), key=lambda t: len(_name(t.id)))
        # One cloud may be made from a whole folder of files, as in ScanNet.
        whole_folder = by_folder[name] and (not namesakes or namesakes[0] in by_folder[name])
        claimed.update(by_folder[name] if whole_folder else namesakes[:1])
    renamed = not claimed and len(left) == len(tiles) == len(unclaimed)  # No name matches, but the counts do.
    return [] if renamed else [tile for tile in left if tile not in claimed]


def _name(tile_id: str) -> str:
    return tile_id.rpartition("/")[2]


def _shortenings(name: str) -> Iterator[str]:
    """`a_classified.copc` may be the tile of `a_classified` or of `a`."""
    yield name
    yield from (name[: each.start()] for each in re.finditer(r"[\W_]", name))
