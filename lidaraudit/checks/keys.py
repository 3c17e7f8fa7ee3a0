"""The check that a cloud has the keys that training reads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from lidaraudit.checks.context import CheckContext, needs
from lidaraudit.checks.registry import Problem, check
from lidaraudit.checks.survey import ScannedCloud, ScannedDataset
from lidaraudit.results.findings import Unknown
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.dataset.files import stages_of
from lidaraudit.spt.keys import LoadedKeys, MissingKey
from lidaraudit.wording import levels_named, place_of

_Stored = tuple[tuple[int, frozenset[str]], ...]


@check(
    "cloud",
    "error",
    together=True,
    essential=True,
    advice="Delete the cloud so that SPT makes it again, or take the feature out of the config.",
    skip=needs(lambda context: context.config, ""),
)
def missing_key(scanned: ScannedDataset, context: CheckContext) -> Iterator[Problem | Unknown]:
    """A key or a level that the configured chain or model reads is absent, or is not loaded.

    The chain reads the keys of `NAGAddKeysTo`, what its edge features are made from, and labels where it samples by
    class. The model reads the hierarchy, `point_hf` and `segment_hf`, and labels in training and validation. A key
    counts only if `point_load_keys` or `segment_load_keys` loads it and no earlier step removes it. With
    `point_load_keys: null`, level 0 takes `segment_load_keys`. Only SPT 3's nano models leave level 0 out,
    and the datamodule must agree with the model on that.

    A key that an earlier step makes is not missing. If that step may be one of your own, and no cloud has the key, the
    verdict is incomplete.
    """
    config = context.config
    assert config is not None

    @cache
    def unmet(generation: int, split: str, stored: _Stored) -> list[MissingKey]:
        keys, harmless = LoadedKeys(config, generation), context.settings.harmless
        return [need for stage in _stages(split, scanned, config) for need in keys.unmet(stage, dict(stored), harmless)]

    if config.model_nano not in (None, config.nano) and any(each.facts.generation == 3 for each in scanned.clouds):
        message = f"datamodule.nano is {config.nano} and model.net.nano is {config.model_nano}; SPT 3 needs them equal."
        yield Problem(message, "level 0", "Choose a nano experiment, or none.", path=config.source)
    anywhere = {
        (at, key) for cloud in scanned.clouds for at, keys in cloud.facts.key_layout.keys.items() for key in keys
    }
    told: set[tuple[str, str]] = set()
    for cloud in scanned.clouds:
        facts, problems = cloud.facts, []
        first, last = (
            LoadedKeys(config, facts.generation).bottom,
            0 if config.partition_stage else config.model_levels or 1,
        )
        if absent := [level for level in range(first, last + 1) if level not in facts.nodes]:
            message = f"The cloud has no {levels_named(absent)}, but the model reads levels {first} to {last}."
            problems.append(Problem(message, levels_named(absent), path=cloud.path))
        else:
            stored = tuple((level, frozenset(keys)) for level, keys in facts.key_layout.keys.items())
            found = [need for need in unmet(facts.generation, cloud.split, stored) if _has_use(cloud, need)]
            doubts = [n for n in found if n.may_be_added_by and (n.removed_by or (n.level, n.key) not in anywhere)]
            certain = [need for need in found if need not in doubts]
            yield from map(_doubt, doubts)
            problems += _lacks([need for need in certain if not need.removed_by], cloud.path)
            for cause in dict.fromkeys(need.removed_by for need in certain if need.removed_by):
                own = [need for need in certain if need.removed_by == cause]
                problem = _left_out(own, cause, config.source)
                yield from [problem] * (("", problem.message) not in told)
                told.add(("", problem.message))
        # A split that links to another's folder may need more of its clouds.
        yield from (each for each in problems if not (cloud.linked and (cloud.id, each.message) in told))
        told.update((cloud.id, each.message) for each in problems)


def _stages(split: str, scanned: ScannedDataset, config: TrainingConfig) -> list[str]:
    """A cloud that no chain reads in this run is checked for the chain of its own split."""
    listed = ["train"] * (scanned.dataset.listed and split == "train")
    return listed or stages_of(split, config) or [split]


def _has_use(cloud: ScannedCloud, need: MissingKey) -> bool:
    """A level with no edges has no edge features either, which is for `edgeless-level` to report."""
    return need.key != "edge_attr" or bool(cloud.facts.edges.get(need.level))


def _described(missing: Iterable[MissingKey]) -> tuple[str, str]:
    """The keys with their levels and readers, and their place."""
    by_key: dict[str, dict[int, str]] = defaultdict(dict)
    for need in missing:
        by_key[need.key].setdefault(need.level, need.reader)
    clauses = (
        f"{key} at {levels_named(sorted(levels))}, which {next(iter(levels.values()))} reads"
        for key, levels in by_key.items()
    )
    return "; and ".join(clauses), place_of(sorted({level for levels in by_key.values() for level in levels}), by_key)


def _lacks(missing: list[MissingKey], path: Path) -> Iterator[Problem]:
    if missing:
        keys, place = _described(missing)
        yield Problem(f"The cloud lacks {keys}.", place, path=path)


def _left_out(missing: list[MissingKey], cause: str, config: Path) -> Problem:
    """The fault is the config's, so it is reported once for all the clouds."""
    keys, place = _described(missing)
    if cause.endswith("_load_keys"):
        return Problem(f"datamodule.{cause} leaves out {keys}.", place, f"Add it to datamodule.{cause}.", path=config)
    return Problem(f"{cause} removes {keys} later.", place, "Keep the key until it has been read.", path=config)


def _doubt(need: MissingKey) -> Unknown:
    reason = (
        f"The clouds, as loaded, have no {need.key}, which {need.reader} reads. {need.may_be_added_by} may add it, "
        "but that was not checked."
    )
    remedy = (
        "Check that with `lidaraudit replay --spt CHECKOUT`. If it holds, put "
        'ignore = ["missing-key"] in lidaraudit.toml, and run this again'
    )
    return Unknown(reason, remedy)
