"""What the report says about the lock that `init` wrote."""

from dataclasses import replace

from lidaraudit.report.document import Command, Fields, Part, Section, Table
from lidaraudit.report.json_report import plain
from lidaraudit.results.audit import Audit
from lidaraudit.results.lock import Behaviour, CodeOutcome, Lock
from lidaraudit.settings.labels import OTHER_CODES
from lidaraudit.wording import counted, joined, shell

_NO_ID: dict[CodeOutcome, str] = {"dropped": "left out by the reader", "raises": "the reader raises"}


def describe_lock(audit: Audit) -> Part:
    """What the user's SPT would train on, and how it behaves."""
    if (result := audit.init) is None:
        return Part()
    lock = result.lock
    clouds = ", ".join(f"{len(listed):,} {split}" for split, listed in lock.splits.items())
    verdict = [f"Wrote {' and '.join(map(str, result.files))}.", f"Your SPT lists these clouds: {clouds}."]
    if result.kept_overrides:
        verdict.append(f"It kept {shell(result.kept_overrides)} from the settings file. To drop one, delete it there.")
    run = [
        ("Data folder", lock.data_folder),
        ("Overrides", shell(result.overrides)),
        ("Hash", lock.hash or ""),
        ("An epoch", counted(lock.batches_per_epoch, "batch") if lock.batches_per_epoch else ""),
        ("GPU", f"{lock.gpu_bytes / 2**30:.1f} GiB" if lock.gpu_bytes else "none on this machine"),
        *_behaviour(lock.behaviour),
    ]
    sections = [Section("The run", [Fields(run)])]
    if lock.num_classes:
        sections.append(Section("Classes", [_classes(lock, lock.num_classes)]))
    summary = {**plain(replace(lock, splits={})), "splits": {split: len(each) for split, each in lock.splits.items()}}
    commands = [Command("Commit both files. Then judge the run", result.next_command)]
    return Part(verdict, sections, commands, data={"init": {"files": result.files, "lock": summary}})


def _behaviour(found: Behaviour) -> list[tuple[str, str]]:
    def either(flag: bool | None, yes: str, no: str) -> str:
        return "could not be tried" if flag is None else yes if flag else no

    return [
        ("Short last batch", either(found.drop_last, "dropped", "kept")),
        ("Links after a selection", either(found.keeps_links, "kept", "may be lost, as in stock SPT 3")),
        ("Graph distances", either(found.squared_graph_distances, "squared, as in stock SPT", "not squared")),
    ]


def _classes(lock: Lock, count: int) -> Table:
    codes: dict[CodeOutcome, list[str]] = {}
    for code, outcome in (lock.label_map or {}).items():
        codes.setdefault(outcome, []).append("all others" if code == OTHER_CODES else code)
    names = dict(enumerate(lock.class_names))
    rows: list[tuple[CodeOutcome, str, str]] = [(label, str(label), names.get(label, "")) for label in range(count)]
    rows.append(("void", str(count), f"{names[count]} [void]" if count in names else "void"))
    rows += [(each, "-", text) for each, text in _NO_ID.items() if each in codes]
    unknown = "unknown" if lock.label_map is None else "none"
    return Table(["Id", "Name", "Raw codes"], [[*row[1:], joined(codes.get(row[0], ())) or unknown] for row in rows], 3)
