"""A saved case, run again."""

from lidaraudit.report.document import Entry, Fields, Level, Part, Section
from lidaraudit.report.json_report import plain
from lidaraudit.report.parts.failures import SPLIT_NAMES, consequence, fault, origin, step_table
from lidaraudit.report.words import place
from lidaraudit.results.audit import Audit
from lidaraudit.results.replay import Case
from lidaraudit.wording import joined


def describe(audit: Audit) -> Part:
    if (result := audit.reproduction) is None:
        return Part()
    case, failure = result.case, result.failure
    saved = f"When it was saved, {fault(case.failure).replace(' has ', ' had ').replace(' is ', ' was ')}."
    if failure is None:
        verdict = ["The batch no longer fails.", saved]
    else:
        verdict = [f"The batch fails again: {fault(failure)} {origin(failure)}.", f"SPT {consequence(failure)}."]
        if (failure.outcome, failure.level) != (case.failure.outcome, case.failure.level):
            verdict.append(saved)
    verdict.append("It ran on the real tensors." if result.in_full else "It could not be run in full.")
    level: Level = "error" if failure else "passed"
    return Part(
        verdict,
        [
            Section("The case", [case_fields(case)], digest=True),
            Section("Step by step", [step_table(result.steps)], digest=True),
        ],
        entries=[Entry("reproduce", str(case.folder), level, " ".join(verdict), case.blamed, failure is not None)],
        data={"reproduce": {"fails": failure is not None, **plain(result)}},
    )


def case_fields(case: Case) -> Fields:
    crops = [f"{place(centre.world)} in {case.clouds[centre.cloud].name}" for centre in case.centres]
    return Fields(
        [
            ("Batch", f"{SPLIT_NAMES[case.split]} batch {case.batch:,} of epoch {case.epoch:,}, seed {case.seed}"),
            ("Clouds", joined(cloud.name for cloud in case.clouds)),
            ("To blame", str(case.blamed)),
            *(("Crop at", crop) for crop in crops[:8]),
            ("Radius", "" if case.radius is None else f"{case.radius:g}"),
            ("Folder", str(case.folder or "")),
        ]
    )
