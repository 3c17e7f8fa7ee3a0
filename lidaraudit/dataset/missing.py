"""Find the clouds that the run would read and that are not on disk. SPT makes those first, and they may crash it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from lidaraudit.config.training import Tiling, TrainingConfig
from lidaraudit.dataset.files import SPLITS, DataFile, Dataset
from lidaraudit.dataset.stages import clouds_by_stage, stages_of
from lidaraudit.dataset.tiles import split_id, subtile_ids
from lidaraudit.findings import Unknown
from lidaraudit.results.unknowns import LIST_FLAGS, WRITE_LIST
from lidaraudit.spelling import counted, joined

_Source = tuple[str, str]
"""A split, and the id of a raw tile."""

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


def missing_clouds(
    on_disk: Sequence[DataFile],
    untiled: Collection[DataFile],
    tiles: Sequence[DataFile],
    config: TrainingConfig,
    *,
    confirmed: bool,
) -> Iterator[Unknown]:
    """`untiled` clouds count whatever the tiling. A `confirmed` list of training clouds needs no others."""
    # SPT preprocesses the training split even where it trains on another.
    needed = {split for split in SPLITS if stages_of(split, config)} | {"train"}
    needed -= {"train"} if confirmed else set()
    pieces: dict[_Source, set[str]] = defaultdict(set)
    for cloud in on_disk:
        pieces[cloud.split, split_id(cloud.id)[0]].add(cloud.id)

    unmade = [tile for tile in _without_clouds(tiles, pieces) if tile.split in needed]
    for training in (True, False):
        if own := [str(tile.path) for tile in unmade if (tile.split == "train") == training]:
            yield _unknown(f"{joined(own, _NAMES_SHOWN)} {'has' if len(own) == 1 else 'have'} no cloud yet.", training)

    tilings = {split_id(cloud.id)[1] for cloud in on_disk}
    tiling = config.tiling or (tilings.pop() if len(tilings) == 1 else Tiling())
    suffixes, exempt = subtile_ids("", tiling), {(cloud.split, split_id(cloud.id)[0]) for cloud in untiled}
    for training in (True, False):
        sources = [each for each in pieces if each[0] in needed and each not in exempt]
        lacking = (
            _first_absent(each[1], suffixes, pieces[each]) for each in sources if (each[0] == "train") == training
        )
        if own := list(filter(None, lacking)):
            reason = f"With {tiling}, {counted(len(own), 'tile')} {'lacks' if len(own) == 1 else 'lack'} some clouds"
            yield _unknown(f"{reason}, such as {joined(own, _NAMES_SHOWN)}.", training)


def _first_absent(tile_id: str, suffixes: Iterable[str], present: Collection[str]) -> str:
    return next((f"{tile_id}{suffix}.h5" for suffix in suffixes if tile_id + suffix not in present), "")


def _without_clouds(tiles: Sequence[DataFile], sources: Collection[_Source]) -> list[DataFile]:
    """A dataset class may keep a tile under another split, or in folders that its id does not have."""
    own = {(tile.split, tile.id) for tile in tiles}
    left = [tile for tile in tiles if (tile.split, tile.id) not in sources]
    unclaimed = {tile_id for split, tile_id in sources if (split, tile_id) not in own}
    left, unclaimed = [tile for tile in left if tile.id not in unclaimed], unclaimed - {tile.id for tile in left}
    # A split that links to another's folder has that split's tiles.
    unclaimed -= {tile_id for _, tile_id in own}
    names = {tile_id.rpartition("/")[2] for tile_id in unclaimed}
    left = [tile for tile in left if names.isdisjoint(tile.id.split("/"))]
    renamed = len(left) == len(tiles) == len(unclaimed)  # No name matches, but each tile has one cloud.
    return [] if renamed else left


def _unknown(reason: str, training: bool) -> Unknown:
    if training:
        return Unknown(reason, f"If SPT's list has it, let SPT preprocess it first. {WRITE_LIST}", LIST_FLAGS)
    return Unknown(reason, f"If SPT's list does not have it, move it out of the dataset. Otherwise, {_PREPROCESS}")
