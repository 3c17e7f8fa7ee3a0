"""Checks across files, and of the config."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from lidaraudit.checks.context import CheckContext, needs
from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.survey import ScannedDataset
from lidaraudit.spt.dataset.files import DataFile, split_id, subtile_ids
from lidaraudit.wording import commonest, counted

_SAME_TIME = 2.0  # seconds: a copy or a checkout writes files in any order, and some file systems round to this


@check("dataset", "warning", advice="Delete the cloud, so that SPT makes it again.")
def stale_cloud(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """A raw tile is newer than its cloud, or one exists without the other.

    SPT skips a tile whose cloud exists, so training goes on with the old points and labels. A cloud's tile may be
    under another split. The check runs when both tiles and clouds were given. It goes by modification times, so copy
    a dataset with a tool that keeps them, such as `rsync -a`.
    """
    dataset = scanned.dataset
    tiles: dict[str, list[DataFile]] = defaultdict(list)
    for tile in dataset.tiles:
        tiles[tile.id].append(tile)
    made: dict[DataFile, list[DataFile]] = defaultdict(list)
    linked = {cloud.path for cloud in scanned.clouds if cloud.linked}
    for cloud in dataset.clouds:
        if sources := tiles.get(split_id(cloud.id)[0]):
            made[next((tile for tile in sources if tile.split == cloud.split), sources[0])].append(cloud)
        elif cloud.path not in linked:
            advice = "Restore the tile, or take the cloud out of the dataset's list."
            yield Problem(f"No raw tile is named {split_id(cloud.id)[0]}.", advice=advice, path=cloud.path)

    refused = {finding.path for finding in scanned.findings if finding.severity == "error"}
    for tile in dataset.tiles:
        clouds, changed = made[tile], _modified(tile.path)
        for cloud in clouds:
            if cloud.path not in linked and changed and changed - (_modified(cloud.path) or changed) > _SAME_TIME:
                yield Problem(f"Its tile, {tile.path}, was changed after the cloud was made.", path=cloud.path)
        wanted, present = subtile_ids(tile.id, context.probe.tiling), {cloud.id for cloud in clouds}
        absent = [name for name in wanted if name not in present]
        if (not clouds or 0 < len(absent) < len(wanted)) and not dataset.listed and tile.path not in refused:
            what = f"{len(absent):,} of its {len(wanted):,} clouds, such as {absent[0]}" if clouds else "a cloud"
            advice = "Run the preprocessing, and scan again: a cloud that does not exist yet was not checked."
            yield Problem(f"The tile lacks {what}.", advice=advice, path=tile.path)


def _modified(path: Path) -> float | None:
    try:
        return path.stat().st_mtime
    except OSError:
        return None


@check("dataset", "warning", advice="Reproject all tiles to one CRS.")
def mixed_crs(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """Tiles disagree on their CRS or its units.

    Sizes and heights then differ from tile to tile, and overlap between splits cannot be seen. The tiles in the
    minority get the finding. Systems are compared by EPSG code where they have one, and a tile that states no CRS
    disagrees with none.
    """
    systems = {tile.path: tile.facts.crs for tile in scanned.tiles}
    aspects = {
        "The unit": {path: crs.horizontal.name for path, crs in systems.items() if crs.horizontal},
        "The CRS": {path: crs.name for path, crs in systems.items() if crs.name},
        "The unit of heights": {path: crs.vertical.name for path, crs in systems.items() if crs.vertical},
    }
    sentences = defaultdict(list)
    for subject, values in aspects.items():
        usual, count = commonest(values.values()) if values else ("", 0)
        for path, value in values.items():
            if value != usual:
                sentences[path].append(f"{subject} is {value} here, but {usual} in {counted(count, 'other tile')}.")
    return (Problem(" ".join(own), "CRS", path=path) for path, own in sentences.items())


@check("dataset", "warning", advice="Move tiles that have the class into training, or merge it with another class.")
def class_balance(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """A class is in validation but not in training, or has less than `rare_class_share` of the training points.

    The model cannot learn it, and it pulls the mean IoU down. Classes come from the clouds' labels or, where there are
    none, from the tiles and the label map. Without either, LAS codes are compared, and a rare code is not reported,
    since it may be meant as void. With `val_on_test`, the test split is the validation.
    """
    config, noun = context.config, "Class"
    labelled = [(c.split, c.path, c.facts.classes | {c.facts.void: 0}) for c in scanned.clouds if c.facts.classes]
    if not labelled:
        convert, noun = (context.train_ids, noun) if context.label_map else (dict, "LAS class")
        labelled = [(tile.split, tile.path, convert(tile.facts.classes)) for tile in scanned.tiles]
    training = {"train", "val"} if config and config.trainval else {"train"}
    validation = {"val", "test"} if config and config.val_on_test else {"val"}

    trained: Counter[int] = Counter()
    validated: Counter[int] = Counter()
    example: dict[tuple[bool, int], Path] = {}
    for split, path, classes in labelled:
        for totals, splits in ((trained, training), (validated, validation)):
            for label, count in classes.items() if split in splits else ():
                if count:
                    totals[label] += count
                    example.setdefault((totals is trained, label), path)
    total, least = trained.total(), context.thresholds.rare_class_share
    for label in sorted(trained | validated) if total else ():
        if not trained[label]:
            seen = f"{counted(validated[label], 'point')} in validation, some in this file, and none in training"
            yield Problem(f"{noun} {label} has {seen}.", f"class {label}", path=example[False, label])
        elif trained[label] < least * total and noun == "Class":
            seen = f"{trained[label]:,} of the {total:,} training points, some in this file"
            message = f"Class {label} has {seen}; it should have at least {least * 100:g}%."
            yield Problem(message, f"class {label}", path=example[True, label])


@check(
    "dataset",
    "error",
    advice="Correct the name, or declare your own with --harmless.",
    skip=needs(lambda context: context.config, ""),
)
def unknown_transform(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """The config names a transform or a parameter that this SPT generation lacks.

    SPT only logs a chain that it cannot build, so a misspelt name surfaces much later, as another error. In
    `pre_transform` it is a warning, and elsewhere an error. The generation is that of the clouds or, when there are
    none, the one that the config fits best. `--harmless` declares a transform or a parameter of your own.
    """
    generations = [cloud.facts.generation for cloud in scanned.clouds]
    chains = defaultdict(list)
    for key, step, message in context.misfits(commonest(generations)[0] if generations else context.generation):
        chains[key == "pre_transform", step.name, message].append(key)
    for (early, name, message), keys in chains.items():
        place, source = ", ".join((*dict.fromkeys(keys), name)), context.config.source if context.config else None
        yield Problem(message, place, severity="warning" if early else None, path=source)
