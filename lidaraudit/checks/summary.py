"""What a scan says about the dataset, apart from its findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from lidaraudit.checks.context import USUAL_VOXEL, CheckContext
from lidaraudit.checks.facts import CloudFacts, Facts, TileFacts
from lidaraudit.checks.survey import Scanned, ScannedDataset
from lidaraudit.results.scan import FileSummary, Kind, SplitSummary
from lidaraudit.settings.options import USUAL_RADIUS
from lidaraudit.spt.dataset.files import SPLITS
from lidaraudit.wording import counted


def summarise_file(file: Scanned[Facts], kind: Kind) -> FileSummary:
    facts = file.facts
    if not isinstance(facts, TileFacts | CloudFacts):
        return FileSummary(file.path, file.split, kind)
    shared = facts.cover.footprint if facts.cover else None, facts.density, facts.classes
    if isinstance(facts, TileFacts):
        units = facts.crs.horizontal.name if facts.crs.horizontal else None
        return FileSummary(file.path, file.split, kind, facts.points, *shared, units=units, crs=facts.crs.name)
    points = facts.nodes[min(facts.nodes)]
    return FileSummary(file.path, file.split, kind, points, *shared, facts.nodes, layout=facts.key_layout.layout)


def summarise_splits(files: Sequence[FileSummary]) -> Iterator[SplitSummary]:
    for kind, split in ((kind, split) for kind in ("tile", "cloud") for split in SPLITS):
        if own := [file for file in files if (file.kind, file.split) == (kind, split)]:
            classes: Counter[int] = Counter()
            nodes: Counter[int] = Counter()
            for file in own:
                classes.update(file.classes)
                nodes.update(file.nodes)
            densities = [file.density for file in own if file.density]
            yield SplitSummary(
                split=split,
                kind=own[0].kind,
                files=len(own),
                unreadable=sum(file.points is None for file in own),
                points=sum(file.points or 0 for file in own),
                density=median(densities) if densities else None,
                classes=dict(sorted(classes.items())),
                nodes=dict(sorted(nodes.items())),
            )


def left_out(scanned: ScannedDataset, context: CheckContext, ran: set[str]) -> Iterator[str]:
    """What the checks that ran had to assume, or could not look at."""
    config = context.config
    if not config and ran & {"isolated-island", "isolated-superpoints"}:
        yield f"With no config, islands were sought for a crop radius of {USUAL_RADIUS:g} m."
    if not config and "coarse-positions" in ran:
        yield f"With no config, coarse-positions took the voxel size to be {USUAL_VOXEL:g} m."
    if "value-range" in ran and not (config and config.max_intensity):
        yield "value-range did not check intensity, which needs max_intensity in the config."
    if "mostly-void" in ran and not (config and config.num_classes):
        yield f"With no num_classes, the label map's highest id, {context.num_classes}, was taken to be void."
    if "ground-fit" in ran and context.step("GroundElevation").get("verticality_threshold"):
        yield "ground-fit did not apply verticality_threshold, which leaves fewer candidates."

    unmeasured = defaultdict(list)
    files: list[Scanned[TileFacts | CloudFacts]] = [*scanned.tiles, *scanned.clouds]
    for file in files:
        if file.facts.unmeasured and not file.linked:
            unmeasured[file.facts.unmeasured].append(file.path)
    for reason, paths in unmeasured.items():
        yield f"The shape of {counted(len(paths), 'file')}, such as {paths[0]}, was not checked: {reason}."
    if flat := [cloud.path for cloud in scanned.clouds if max(cloud.facts.nodes) == 0 and not cloud.linked]:
        yield (
            f"There is no hierarchy to check or replay in {counted(len(flat), 'cloud')} of one level, such as "
            f"{flat[0]}. EZ-SP's partition stage writes those."
        )
    splits = {cloud.split for cloud in scanned.clouds if not cloud.linked}
    if "split-overlap" in ran and len(splits) > 1 and (lost := sum(not cloud.facts.cover for cloud in scanned.clouds)):
        yield f"split-overlap sought only copies of {counted(lost, 'cloud')} with no pos_offset."
