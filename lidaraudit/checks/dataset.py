"""Checks across files, and of the config."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from lidaraudit.checks.context import CheckContext, Scanned, ScannedCloud, ScannedDataset
from lidaraudit.checks.facts import ALL_CELLS, COVER, FEWEST_POINTS, CloudFacts, Cover, TileFacts
from lidaraudit.checks.registry import Check, Problem
from lidaraudit.settings.labels import VOID
from lidaraudit.spt.collate import Difference, differences
from lidaraudit.spt.config.training import SPLITS
from lidaraudit.spt.dataset.files import DataFile, parse_cloud_id, subtile_ids
from lidaraudit.spt.dataset.layout import UNPRUNED
from lidaraudit.wording import commonest, counted, keys_in, place_of

# These checks run first, and their findings explain why a cloud differs from the others.
_SAME_FAULT = ("missing-key", "label-width", "broken-hierarchy", "bad-edges")
_LOCAL_REACH = 500.0  # metres: the size of a DALES tile. Projected systems keep their origin far from any data
_SAME_TIME = 2.0  # seconds: a copy or a checkout writes files in any order, and some file systems round to this

_ReadableFile = Scanned[TileFacts | CloudFacts]


@Check(
    "dataset",
    "error",
    essential=True,
    needs=["clouds", "every file"],
    advice="Delete the cloud, so that SPT makes it again with today's settings.",
)
def collate_mismatch(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """Clouds cannot be batched together.

    They differ in SPT's generation, in the layout of instances, in levels, or in the presence, row shape or kind of
    dtype of a key that SPT loads. Each cloud in the minority gets the finding, with every key path that differs.
    Widths of integers and floats differ by design.

    Keys are compared among the clouds that share batches, so test clouds need no labels. Layouts and levels
    are compared across all splits.
    """
    config, clouds = context.config, [cloud for cloud in scanned.clouds if not cloud.linked]
    merged = {"val": "train"} if config and config.trainval else {}
    generation = generation_of(scanned, context)
    groups: dict[str, list[ScannedCloud]] = defaultdict(list)
    for cloud in clouds:
        groups[merged.get(cloud.split, cloud.split)].append(cloud)

    def compare(members: list[ScannedCloud]) -> list[tuple[ScannedCloud, Difference]]:
        found = differences([cloud.facts.key_layout for cloud in members], partial(context.loads, generation))
        return [(members[difference.cloud], difference) for difference in found]

    found = [pair for pair in compare(clouds) if pair[1].level is None]
    odd = {cloud.path for cloud, _ in found}
    for members in groups.values():
        found += compare([cloud for cloud in members if cloud.path not in odd])

    explained = defaultdict(set)
    for finding in scanned.findings:
        if finding.check in _SAME_FAULT:
            explained[finding.path].update(keys_in(finding.place) or ["levels"])
    by_path = defaultdict(list)
    for cloud, difference in found:
        if difference.key not in explained[cloud.path]:
            by_path[cloud.path].append(difference)
    for path, own in by_path.items():
        yield Problem(
            f"It cannot be batched with the others: {'; '.join(difference.message for difference in own)}.",
            own[0].key if own[0].level is None else place_of([own[0].level], [own[0].key]),
            path=path,
        )


@Check("dataset", "error", advice="Keep each tile, and the ground that it covers, in one split.")
def split_overlap(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """The same tile, or the same ground, is in two splits.

    The scores of the later split then flatter the model. A copy is an error, whatever its name, compression or order
    of points. Sharing more than `overlap_share` of the smaller file's ground is a warning: ground is where a file has
    points, and not its bounding box. A split's folder that is a link to another's is deliberate, and is not reported.
    Nor is the ground of scenes in local coordinates: files that state no CRS and come within 500 m of the origin.
    """
    tiles = [tile for tile in scanned.tiles if tile.facts.points >= FEWEST_POINTS]
    reported: set[tuple[str, str]] = set()
    for kind in (tiles, scanned.clouds):
        # Clouds that were made from overlapping tiles would only repeat the finding.
        files = [f for f in kind if not _is_shared(f) and (f.split, parse_cloud_id(f.id)[0]) not in reported]
        if len({file.split for file in files}) > 1:
            for file, problem in _overlaps(sorted(files, key=_rank), context.thresholds.overlap_share):
                reported.add((file.split, file.id))
                yield problem


@Check("dataset", "warning", needs=["tiles", "clouds"], advice="Delete the cloud, so that SPT makes it again.")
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
        if sources := tiles.get(parse_cloud_id(cloud.id)[0]):
            made[next((tile for tile in sources if tile.split == cloud.split), sources[0])].append(cloud)
        elif cloud.path not in linked and not dataset.lock:  # With a lock, `missing-tile` knows better.
            advice = "Restore the tile, or take the cloud out of the dataset's list."
            yield Problem(f"No raw tile is named {parse_cloud_id(cloud.id)[0]}.", advice=advice, path=cloud.path)

    refused = {finding.path for finding in scanned.findings if finding.severity == "error"}
    for tile in dataset.tiles:
        clouds, changed = made[tile], _modified(tile.path)
        for cloud in clouds:
            if cloud.path not in linked and changed and changed - (_modified(cloud.path) or changed) > _SAME_TIME:
                yield Problem(f"Its tile, {tile.path}, was changed after the cloud was made.", path=cloud.path)
        wanted, present = subtile_ids(tile.id, context.measuring.tiling), {cloud.id for cloud in clouds}
        absent = [name for name in wanted if name not in present]
        if (not clouds or 0 < len(absent) < len(wanted)) and not dataset.listed and tile.path not in refused:
            what = f"{len(absent):,} of its {len(wanted):,} clouds, such as {absent[0]}" if clouds else "a cloud"
            advice = "Run the preprocessing, and scan again: a cloud that does not exist yet was not checked."
            yield Problem(f"The tile lacks {what}.", advice=advice, path=tile.path)


@Check("dataset", "warning", needs=["tiles", "every file"], advice="Reproject all tiles to one CRS.")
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


@Check(
    "dataset",
    "warning",
    needs=["every file"],
    advice="Move tiles that have the class into training, or merge it with another class.",
)
def class_balance(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """A class is in validation but not in training, or has less than `rare_class_share` of the training points.

    The model cannot learn it, and it pulls the mean IoU down. Classes come from the clouds' labels or, where there are
    none, from the tiles and the label map. Without either, class codes are compared, and a rare code is not reported,
    since it may be meant as void. With `val_on_test`, the test split is the validation.
    """
    config, noun = context.config, "Class"
    labelled = [(c.split, c.path, c.facts.classes | {c.facts.void: 0}) for c in scanned.clouds if c.facts.classes]
    if not labelled:
        labelled = [(tile.split, tile.path, tile.facts.classes) for tile in scanned.tiles]
        if context.label_map:
            labelled = [(split, path, {**context.train_ids(codes), VOID: 0}) for split, path, codes in labelled]
        else:
            noun = "Class code"

    def count(splits: set[str]) -> tuple[Counter[int], dict[int, Path]]:
        """The points of each class in these splits, and the first file that has some."""
        totals: Counter[int] = Counter()
        examples: dict[int, Path] = {}
        for split, path, classes in labelled:
            if split in splits:
                totals += Counter(classes)
                examples = {label: path for label, points in classes.items() if points} | examples
        return totals, examples

    trained, trained_in = count({"train", "val"} if config and config.trainval else {"train"})
    validated, validated_in = count({"val", "test"} if config and config.val_on_test else {"val"})
    total, least = trained.total(), context.thresholds.rare_class_share
    for label in sorted(trained | validated) if total else ():
        name = noun == "Class" and context.class_name(label)
        subject = f"{noun} {label} ({name})" if name else f"{noun} {label}"
        if not trained[label]:
            seen = f"{counted(validated[label], 'point')} in validation, some in this file, and none in training"
            yield Problem(f"{subject} has {seen}.", f"class {label}", path=validated_in[label])
        elif trained[label] < least * total and noun == "Class":
            seen = f"{trained[label]:,} of the {total:,} training points, some in this file"
            message = f"{subject} has {seen}; it should have at least {least * 100:g}%."
            yield Problem(message, f"class {label}", path=trained_in[label])


@Check("dataset", "error", needs=["config"], advice="Correct the name, or declare your own with --harmless.")
def unknown_transform(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """The config names a transform or a parameter that this SPT generation lacks.

    SPT only logs a chain that it cannot build, so a misspelt name surfaces much later, as another error. In
    `pre_transform` it is a warning, and elsewhere an error. The generation is that of the clouds or, when there are
    none, the one that the config fits best. `--harmless` declares a transform or a parameter of your own.
    """
    chains = defaultdict(list)
    for key, step, message in context.misfits(generation_of(scanned, context)):
        chains[key == "pre_transform", step.name, message].append(key)
    for (early, name, message), keys in chains.items():
        place, source = ", ".join((*dict.fromkeys(keys), name)), context.config.source if context.config else None
        yield Problem(message, place, severity="warning" if early else None, path=source)


def generation_of(scanned: ScannedDataset, context: CheckContext) -> int:
    """That of most clouds or, when there are none, the one that the config fits best."""
    return commonest(cloud.facts.generation for cloud in scanned.clouds)[0] if scanned.clouds else context.generation


def _is_shared(file: _ReadableFile) -> bool:
    return file.linked or UNPRUNED in file.path.parent.resolve().parts


def _rank(file: _ReadableFile) -> int:
    return SPLITS.index(file.split)


def _overlaps(files: Sequence[_ReadableFile], most: float) -> Iterator[tuple[_ReadableFile, Problem]]:
    """At most one problem for each file, and always for the file of the later split."""
    originals: dict[tuple[float, ...], _ReadableFile] = {}
    distinct = []
    for file in files:
        original = originals.setdefault(file.facts.fingerprint, file)
        if original.split == file.split:
            distinct.append(file)
        else:
            message = f"This {file.split} file has the same points as {original.path}, which is in {original.split}."
            yield file, Problem(message, path=file.path)
    seen = set()
    for first, second, share in _shared_ground(distinct, most):
        other, file = sorted((first, second), key=_rank)
        if file.path not in seen:
            seen.add(file.path)
            message = (
                f"This {file.split} file and {other.path}, which is in {other.split}, share {share:.0%} of the smaller "
                f"one's ground; the limit is {most:.0%}."
            )
            x0, y0, x1, y1 = _common_box(_cover(file), _cover(other))
            place = f"from {x0:.2f}, {y0:.2f} to {x1:.2f}, {y1:.2f}"
            yield file, Problem(message, place, severity="warning", path=file.path)


def is_local(facts: TileFacts | CloudFacts) -> bool:
    """Whether a file has coordinates of its own, as indoor scenes do, so that they say nothing of where it is."""
    if not facts.cover or (isinstance(facts, TileFacts) and facts.crs.name):
        return False
    x0, y0, x1, y1 = facts.cover.footprint
    return max(x0, y0, -x1, -y1) < _LOCAL_REACH


def _cover(file: _ReadableFile) -> Cover:
    return file.facts.cover or Cover((0, 0, 0, 0), 0)


def _shared_ground(files: Sequence[_ReadableFile], most: float) -> Iterator[tuple[_ReadableFile, _ReadableFile, float]]:
    """For each file and each other split, one file at least as large that shares its ground.

    A hierarchical grid limits the comparisons to neighbours: each file goes into cells of the power of two that fits.
    """
    buckets: dict[tuple[str, int, int, int], list[_ReadableFile]] = defaultdict(list)
    placed = []
    for file in files:
        x0, y0, x1, y1 = _cover(file).footprint
        if x1 > x0 and y1 > y0 and not is_local(file.facts):
            power = math.ceil(math.log2(max(x1 - x0, y1 - y0)))
            buckets[file.split, power, int(x0 // 2.0**power), int(y0 // 2.0**power)].append(file)
            placed.append((file, power))
    grids = sorted({key[:2] for key in buckets})
    for file, own_power in placed:
        x0, y0, _, _ = _cover(file).footprint
        for split, power in grids:
            if split == file.split or power < own_power:
                continue
            x, y = int(x0 // 2.0**power), int(y0 // 2.0**power)
            cells = product((x, x - 1, x + 1), (y, y - 1, y + 1))
            for other in (other for cell in cells for other in buckets.get((split, power, *cell), ())):
                if _same_system(file, other) and (share := _share(_cover(file), _cover(other), most)) > most:
                    yield file, other, share
                    break


def _same_system(*files: _ReadableFile) -> bool:
    return len({file.facts.crs.name for file in files if isinstance(file.facts, TileFacts)} - {None}) < 2


def _common_box(a: Cover, b: Cover) -> tuple[float, ...]:
    return *map(max, a.footprint[:2], b.footprint[:2]), *map(min, a.footprint[2:], b.footprint[2:])


def _share(a: Cover, b: Cover, floor: float) -> float:
    """The share of the smaller one's ground that both cover. Anything up to `floor` may be given as 0."""
    x0, y0, x1, y1 = _common_box(a, b)
    share = max(0, x1 - x0) * max(0, y1 - y0) / min(a.area, b.area)
    if share <= floor:
        return 0.0
    if a.cells != ALL_CELLS or b.cells != ALL_CELLS:
        xs, ys = ([low + (high - low) * (n + 0.5) / COVER for n in range(COVER)] for low, high in ((x0, x1), (y0, y1)))
        share *= sum(a.holds(x, y) and b.holds(x, y) for x, y in product(xs, ys)) / COVER**2
    return min(share, 1.0)


def _modified(path: Path) -> float | None:
    try:
        return path.stat().st_mtime
    except OSError:
        return None
