"""Runs a saved case again from its folder alone, on lidaraudit's model or through the user's SPT."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from lidaraudit.errors import AuditError
from lidaraudit.formats.source import CloudSource
from lidaraudit.parallel.executor import Executor
from lidaraudit.replay.casefile import CONFIG_FILE, SavedCase, open_case
from lidaraudit.replay.cases import spec_of, states_to_failure, step_counts
from lidaraudit.replay.full import FullRun
from lidaraudit.replay.inputs import optional_columns
from lidaraudit.replay.prepare import skeletons_of
from lidaraudit.replay.spt_runner import LIGHTNING_STAGES, UNINSPECTED, failure_of, steps_of
from lidaraudit.results.replay import Reproduction
from lidaraudit.settings.options import Settings
from lidaraudit.settings.values import device_name
from lidaraudit.skeleton.cache import SkeletonCache
from lidaraudit.skeleton.device import choose_device, default_budget
from lidaraudit.skeleton.engine import Engine
from lidaraudit.spt.chain import chain_for
from lidaraudit.spt.config.documents import read_document
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.config.training import TrainingConfig
from lidaraudit.spt.dataset.layout import CASE_FILE
from lidaraudit.spt.process import SptCheckout, launch


def reproduce_case(folder: Path, device: str = "auto") -> Reproduction:
    """The folder's config and clouds are taken as they are now, so a remedy can be tried on the very batch."""
    saved = open_case(folder)
    if saved.source != "replay":
        raise AuditError(f"{folder} came from SPT's own code, so only that can run it again. Pass --spt CHECKOUT.")
    notes = saved.changes()
    assert saved.case.folder is not None
    case, config = saved.case, load_config(saved.case.folder / CONFIG_FILE)
    sources = saved.sources()
    engine = _engine(saved, sources, config, choose_device(device))
    spec = spec_of(case, range(len(sources)))
    failure = next((failed.failure for failed in engine.failures(spec)), None)
    full = FullRun(case.split, sources, engine, config)
    if case.failure.key:  # the clouds that showed it to be a stored key may not be in this batch
        full.stored_keys.add((case.failure.level or 0, case.failure.key))
    ran = full.run(spec, failure)
    unrun = [] if ran else [f"{finding.path}: {finding.message}" for finding in full.findings.values()]
    if unrun and failure is None:
        raise AuditError(unrun[0])
    failure = ran.tensor_failure.failure if ran and ran.tensor_failure else failure
    counts = step_counts(engine.chain, states_to_failure(engine.chain, list(engine.states(spec)), failure))
    notes += [*unrun, *full.not_checked]
    return Reproduction(case, failure, counts, tuple(notes), ran is not None, partitioned=bool(full.partitioned))


def _engine(saved: SavedCase, sources: Sequence[CloudSource], config: TrainingConfig, device: torch.device) -> Engine:
    harmless = saved.data.get("harmless")
    if not isinstance(harmless, list):
        raise AuditError(f"The case.json of {saved.case.folder} is damaged: harmless is not a list.")
    needs = optional_columns(config, Settings(harmless=tuple(map(str, harmless))))
    with SkeletonCache(sources, needs, Executor(1), reuse=False) as cache:
        archive = cache.load()
    for path, flaw in cache.flaws.items():
        raise AuditError(f"{path}: {flaw.message}")
    skeletons = skeletons_of(sources, archive, device)
    return Engine(chain_for(saved.case.split, skeletons, config, harmless), skeletons, default_budget(device))


def reproduce_live(path: Path, spt: SptCheckout, device: str = "auto") -> Reproduction:
    """The checkout, config and clouds are taken as they are now, so a remedy can be tried on the very batch."""
    saved = open_case(path)
    folder, data = saved.case.folder, saved.data
    assert folder is not None
    if saved.source == "replay":
        raise AuditError(f"{folder} has lidaraudit's own random draws, which SPT cannot repeat. Leave out --spt.")
    if not (folder / CONFIG_FILE).exists():
        raise AuditError(f"{folder} has no {CONFIG_FILE}, so its chain is unknown. Give Guard.wrap the datamodule.")
    _check(saved, folder / CASE_FILE)
    device = data["device"] if device_name(device) == "auto" else device
    if device.partition(":")[0] != data["device"]:
        raise AuditError(f"{folder} was seeded on {data['device']}, and no other device repeats its draws.")
    notes = saved.changes()
    config = read_document(folder / CONFIG_FILE).content
    with tempfile.TemporaryDirectory(prefix="lidaraudit-") as scratch, launch(spt) as process:
        clouds = list(_clouds(saved, Path(scratch)))
        doing = f"building the datamodule of {folder} on {device}"
        about = process.ask(
            doing, "batches.start", config=config, trusted=False, device=device, splits=[saved.case.split]
        )
        batch = {"stage": data["stage"], "epoch": saved.case.epoch, "clouds": clouds, "seed": data["chain_seed"]}
        record = process.ask(f"running {folder}", "batches.batch", **batch)
    if (then := data["versions"].get("torch")) != (now := about["versions"]["torch"]):
        notes.append(f"The case was saved with torch {then}, and torch {now} may draw differently from its seed.")
    if not record.get("inspected", True):
        notes.append(UNINSPECTED.format(saved.case.split))
    return Reproduction(saved.case, failure_of(record), steps_of(record), tuple(notes))


def _check(saved: SavedCase, file: Path) -> None:
    """The keys that only these cases have."""
    data = saved.data
    seeds = data["load_seeds"] if isinstance(data.get("load_seeds"), list) else []
    sound = {
        "a seed": all(type(seed) is int and 0 <= seed < 2**32 for seed in (data.get("chain_seed"), *seeds)),
        "load_seeds": len(seeds) == len(saved.files),
        "stage": data.get("stage") in LIGHTNING_STAGES[saved.case.split],
        "device": isinstance(data.get("device"), str) and data["device"].isalpha(),
        "versions": isinstance(data.get("versions"), dict),
    }
    for name in (name for name, holds in sound.items() if not holds):
        raise AuditError(f"{file} is damaged: {name} is missing or wrong.")


def _clouds(saved: SavedCase, scratch: Path) -> Iterator[dict[str, Any]]:
    """The batch as the driver takes it. Each cloud gets its own name back, since a dataset's code may read it."""
    for slot, (path, file) in enumerate(zip(saved.case.clouds, saved.files, strict=True)):
        named = scratch / str(slot) / path.name
        try:
            named.parent.mkdir()
            shutil.copyfile(file, named)
        except (OSError, ValueError) as error:
            raise AuditError(f"Cannot copy {file} to {named}: {error}.") from error
        yield {"path": str(path), "file": str(named), "load_seed": saved.data["load_seeds"][slot]}
