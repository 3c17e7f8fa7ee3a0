"""`partition --tune`: proposes settings, as overrides that can be pasted."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lidaraudit.audit.job import Job
from lidaraudit.audit.locks import overrides_that_count
from lidaraudit.audit.opening import init_command
from lidaraudit.audit.partition import PartitionJob, open_partition
from lidaraudit.errors import AuditError
from lidaraudit.results.audit import Audit
from lidaraudit.results.findings import Unknown
from lidaraudit.results.partition import TunedSetting, TuningResult, parts_of
from lidaraudit.settings.file import override_key
from lidaraudit.settings.options import options_of
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.preprocess.overrides import OverrideWriter
from lidaraudit.spt.preprocess.recipe import Recipe
from lidaraudit.spt.preprocess.tuning.tuner import Tuner, TuningProposal
from lidaraudit.wording import counted


def run_tuning(job: Job) -> Audit:
    began, config = time.perf_counter(), job.needed_config()
    with open_partition(job) as work:
        if not work.tasks:
            raise AuditError(" ".join(("--tune needs raw tiles, and none was found.", *job.dataset.not_checked)))
        recipe = work.recipe()
        if isinstance(recipe, str):
            return _to_tune_again(work.audit(recipe, ()))
        # A dataset class may set its tiling in Python, where no override reaches.
        may_retile = not job.lock or load_config(config.source, config.overrides).tiling == config.tiling
        tuner = Tuner(work.runner, job.progress, may_retile=may_retile)
        proposal = tuner.tune(recipe, work.tasks)
        if proposal is None:
            return _to_tune_again(work.audit(recipe, list(tuner.unread.values())))
        tiles = [*proposal.best.tiles, *tuner.unread.values()]
        audit = work.audit(proposal.best.recipe, tiles)
        audit = replace(audit, partition=work.result(tiles, (), began), tuning=_result(work, proposal))
    assert audit.tuning
    if windows := [part for part in parts_of(tiles) if part.failure and not isinstance(part.part, int)]:
        reason = f"The partition fails on {counted(len(windows), 'window')}, such as one of {windows[0].id}."
        unknown = Unknown(reason, "Find out whether whole sub-tiles do", command=audit.tuning.next_command)
        audit = replace(audit, input_unknowns=(*audit.input_unknowns, unknown))
    if not proposal.every_tile:
        audit = audit.leaving_out("Only windows, and the smallest and sparsest sub-tiles, were partitioned.")
    return _to_tune_again(audit)


def _to_tune_again(audit: Audit) -> Audit:
    return replace(audit, rerun=(*audit.rerun, "--tune"))


def _result(work: PartitionJob, proposal: TuningProposal) -> TuningResult:
    job, current, best = work.job, proposal.current, proposal.best
    changes = tuple(_changes(current.recipe, best.recipe))
    words = OverrideWriter(job.needed_config(), best.recipe.generation).words((c.name, c.proposed) for c in changes)
    # A key that the user's own override adds must still be added when ours takes its place.
    added = {override_key(each).lstrip("+") for each in job.settings.overrides if each.startswith("+")}
    overrides = tuple(f"++{word}" if override_key(word) in added else word for word in words)
    figures = current.figures, best.figures, proposal.every_tile, proposal.searched_share
    return TuningResult(changes, *figures, proposal.notes, overrides, _next_command(job, overrides))


def _changes(current: Recipe, best: Recipe) -> Iterator[TunedSetting]:
    old, new = (
        {"xy_tiling": each.tiling.xy, "pc_tiling": each.tiling.pc, **each.named_settings()} for each in (current, best)
    )
    return (TunedSetting(name, old[name], new[name]) for name in old if old[name] != new[name])


def _next_command(job: Job, overrides: Sequence[str]) -> tuple[str, ...]:
    """With a lock, other settings give SPT another hash folder, which only `init` can ask for."""
    replaced = {override_key(each).lstrip("+") for each in overrides}
    kept = [each for each in job.given.get("overrides", ()) if override_key(each).lstrip("+") not in replaced]
    if not (job.lock and overrides):
        return job.command_line("partition", job.typed_paths, {**job.given, "overrides": (*kept, *overrides)})
    options = {name: job.given[name] for name in options_of("init") if name in job.given}
    options["overrides"] = (*overrides_that_count(job.lock.lock, job.settings, kept), *overrides)
    return init_command(job, job.lock, options)
