"""The check that splits share no tile and no ground."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.facts import ALL_CELLS, COVER, FEWEST_POINTS, CloudFacts, Cover, TileFacts
from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.survey import Scanned, ScannedDataset
from lidaraudit.spt.dataset.files import SPLITS, split_id
from lidaraudit.spt.dataset.layout import UNPRUNED

File = Scanned[TileFacts | CloudFacts]


@check("dataset", "error", advice="Keep each tile, and the ground that it covers, in one split.")
def split_overlap(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """The same tile, or the same ground, is in two splits.

    The scores of the later split then flatter the model. A copy is an error, whatever its name, compression or order
    of points. Sharing more than `overlap_share` of the smaller file's ground is a warning: ground is where a file has
    points, and not its bounding box. A split's folder that is a link to another's is deliberate, and is not reported.
    """
    tiles = [tile for tile in scanned.tiles if tile.facts.points >= FEWEST_POINTS]
    reported: set[tuple[str, str]] = set()
    for kind in (tiles, scanned.clouds):
        # Clouds that were made from overlapping tiles would only repeat the finding.
        files = [f for f in kind if not _is_shared(f) and (f.split, split_id(f.id)[0]) not in reported]
        if len({file.split for file in files}) > 1:
            for file, problem in _overlaps(sorted(files, key=_rank), context.thresholds.overlap_share):
                reported.add((file.split, file.id))
                yield problem


def _is_shared(file: File) -> bool:
    return file.linked or UNPRUNED in file.path.parent.resolve().parts


def _rank(file: File) -> int:
    return [str(split) for split in SPLITS].index(file.split)


def _overlaps(files: Sequence[File], most: float) -> Iterator[tuple[File, Problem]]:
    """At most one for each file, and always for the file of the later split."""
    originals: dict[tuple[float, ...], File] = {}
    distinct = []
    for file in files:
        original = originals.setdefault(file.facts.content, file)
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


def _cover(file: File) -> Cover:
    return file.facts.cover or Cover((0, 0, 0, 0), 0)


def _shared_ground(files: Sequence[File], most: float) -> Iterator[tuple[File, File, float]]:
    """For each file and each other split, one file at least as large that shares its ground.

    Files go into grids whose cells are powers of two, each into the one that fits it, so only neighbours are compared.
    """
    buckets: dict[tuple[str, int, int, int], list[File]] = defaultdict(list)
    placed = []
    for file in files:
        x0, y0, x1, y1 = _cover(file).footprint
        if x1 > x0 and y1 > y0:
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


def _same_system(*files: File) -> bool:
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
