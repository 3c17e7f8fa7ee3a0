"""Run a saved case again, from its folder alone."""

from pathlib import Path

import torch

from lidaraudit.config.load import load_config
from lidaraudit.config.training import TrainingConfig
from lidaraudit.dataset.files import DataFile, Dataset
from lidaraudit.errors import AuditError
from lidaraudit.replay.casefile import CONFIG_FILE, SavedCase, open_case
from lidaraudit.replay.cases import one_trial, states_to_failure, step_counts
from lidaraudit.replay.engine import Engine
from lidaraudit.replay.full import FullRun
from lidaraudit.replay.machine import choose_device, default_budget
from lidaraudit.replay.options import ReplayOptions
from lidaraudit.replay.stage import chain_for, skeletons_of
from lidaraudit.replay.store import SkeletonStore
from lidaraudit.results.replay import Reproduction


def reproduce_case(folder: Path, device: str = "auto") -> Reproduction:
    """The folder's config and clouds are taken as they are now, so a remedy can be tried on the very batch."""
    saved = open_case(folder)
    if saved.source != "replay":
        raise AuditError(f"{folder} came from SPT's own code, so only that can run it again. Pass --spt CHECKOUT.")
    notes = [f"{path} is not the cloud that the case was saved with." for path in saved.changed()]
    assert saved.case.folder is not None
    case, config = saved.case, load_config(saved.case.folder / CONFIG_FILE)
    engine = _engine(saved, config, choose_device(device))
    trial = one_trial(case.seed, case.split, case.epoch, case.batch, range(len(saved.files)))
    failure = next((failed.failure for failed in engine.failures(trial)), None)
    full = FullRun(case.split, saved.files, engine, config)
    if case.failure.key:  # the clouds that showed it to be a stored key may not be in this batch
        full.stored_keys.add((case.failure.level or 0, case.failure.key))
    ran = full.run(trial, failure)
    unrun = [] if ran else [f"{finding.path}: {finding.message}" for finding in full.findings.values()]
    if unrun and failure is None:
        raise AuditError(unrun[0])
    failure = ran.breakage.failure if ran and ran.breakage else failure
    counts = step_counts(engine.chain, states_to_failure(engine.chain, list(engine.states(trial)), failure))
    return Reproduction(case, failure, counts, (*notes, *unrun, *full.not_checked), in_full=ran is not None)


def _engine(saved: SavedCase, config: TrainingConfig, device: torch.device) -> Engine:
    harmless = saved.data.get("harmless")
    if not isinstance(harmless, list):
        raise AuditError(f"The case.json of {saved.case.folder} is damaged: harmless is not a list.")
    dataset = Dataset(clouds=tuple(DataFile(path, "train", path.stem) for path in saved.files), listed=True)
    with SkeletonStore(dataset, config, ReplayOptions(cache=False, workers=1)) as store:
        pack = store.load()
    for path, flaw in store.flaws.items():
        raise AuditError(f"{path}: {flaw.message}")
    skeletons = skeletons_of(saved.files, pack, device)
    return Engine(chain_for(saved.case.split, skeletons, config, harmless), skeletons, default_budget(device))
