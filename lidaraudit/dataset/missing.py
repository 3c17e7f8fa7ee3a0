"""Find the clouds that the run would read and that are not on disk. SPT makes those first, and they may crash it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lidaraudit.config.training import Tiling, TrainingConfig
from lidaraudit.dataset.files import SPLITS, DataFile, Dataset
from lidaraudit.dataset.layout import absolute, tile_place
from lidaraudit.dataset.selection import UNUSED_MARK
from lidaraudit.dataset.sources import Source, tiles_among, without_clouds
from lidaraudit.dataset.stages import clouds_by_stage, stages_of
from lidaraudit.dataset.tiles import split_id, subtile_ids
from lidaraudit.findings import Unknown
from lidaraudit.results.unknowns import LIST_FLAGS, WRITE_LIST
from lidaraudit.spelling import counted, joined

_NAMES_SHOWN = 3
_PREPROCESS = "let SPT finish its preprocessing with this config, then run this again"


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
    pieces: dict[Source, set[str]] = defaultdict(set)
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
