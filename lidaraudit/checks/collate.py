"""The check that clouds can be batched together."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from lidaraudit.checks.context import CheckContext
from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.survey import ScannedCloud, ScannedDataset
from lidaraudit.spt.collate import Difference, differences
from lidaraudit.wording import commonest, keys_in, place_of

_SAME_FAULT = ("missing-key", "label-width", "broken-hierarchy", "bad-edges")


@check("dataset", "error", essential=True, advice="Delete the cloud, so that SPT makes it again with today's settings.")
def collate_mismatch(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem]:
    """Clouds cannot be batched together.

    They differ in SPT's generation, in the layout of instances, in levels, or in the presence, row shape or kind of
    dtype of a key that SPT loads. Each cloud in the minority gets the finding, with every key path that differs.
    Widths of integers and floats differ by design.

    Keys are compared among the clouds that share batches, so test clouds need no labels. Layouts and levels
    are compared across all splits.
    """
    config, clouds = context.config, scanned.clouds
    merged = {"val": "train"} if config and config.trainval else {}
    generation = commonest(cloud.facts.generation for cloud in clouds)[0] if clouds else context.generation
    groups: dict[str, list[ScannedCloud]] = defaultdict(list)
    for cloud in clouds:
        if not cloud.linked:
            groups[merged.get(cloud.split, cloud.split)].append(cloud)

    def compare(members: list[ScannedCloud]) -> list[tuple[ScannedCloud, Difference]]:
        found = differences([cloud.facts.key_layout for cloud in members], partial(context.loads, generation))
        return [(members[difference.cloud], difference) for difference in found]

    found = [pair for pair in compare([cloud for cloud in clouds if not cloud.linked]) if pair[1].level is None]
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
