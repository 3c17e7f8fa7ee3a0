"""Run a case of the guard, or of `replay --spt`, again through the user's SPT."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lidaraudit.config.documents import read_document
from lidaraudit.errors import AuditError
from lidaraudit.live.process import Spt, launch
from lidaraudit.live.records import STAGES, UNINSPECTED, failure_of, steps_of
from lidaraudit.replay.casefile import CASE_FILE, CONFIG_FILE, SavedCase, open_case
from lidaraudit.replay.options import check_device
from lidaraudit.results.replay import Reproduction


def reproduce_live(path: Path, spt: Spt, device: str = "auto") -> Reproduction:
    """The checkout, config and clouds are taken as they are now, so a remedy can be tried on the very batch."""
    saved = open_case(path)
    folder, data = saved.case.folder, saved.data
    assert folder is not None
    if saved.source == "replay":
        raise AuditError(f"{folder} has lidaraudit's own random draws, which SPT cannot repeat. Leave out --spt.")
    if not (folder / CONFIG_FILE).exists():
        raise AuditError(f"{folder} has no {CONFIG_FILE}, so its chain is unknown. Give Guard.wrap the datamodule.")
    _check(saved, folder / CASE_FILE)
    device = data["device"] if check_device(device) == "auto" else device
    if device.partition(":")[0] != data["device"]:
        raise AuditError(f"{folder} was seeded on {data['device']}, and no other device repeats its draws.")
    notes = [f"{file} is not the cloud that the case was saved with." for file in saved.changed()]
    config = read_document(folder / CONFIG_FILE).content
    with tempfile.TemporaryDirectory(prefix="lidaraudit-") as scratch, launch(spt) as process:
        clouds = list(_clouds(saved, Path(scratch)))
        doing = f"building the datamodule of {folder} on {device}"
        about = process.ask(doing, "start", config=config, trusted=False, device=device, splits=[saved.case.split])
        batch = {"stage": data["stage"], "epoch": saved.case.epoch, "clouds": clouds, "seed": data["chain_seed"]}
        record = process.ask(f"running {folder}", "batch", **batch)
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
        "stage": data.get("stage") in STAGES[saved.case.split],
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
