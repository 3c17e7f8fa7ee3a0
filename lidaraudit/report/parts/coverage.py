"""What the verdict leaves out: findings that were set aside, and whatever was not checked."""

from collections.abc import Iterator

from lidaraudit.report.document import Bullets, Entry, Line, Part, Section
from lidaraudit.results.audit import Audit
from lidaraudit.wording import counted, joined

STALE_SHOWN = 5


def describe(audit: Audit) -> Part:
    aside = list(_set_aside(audit))
    sections = [Section("Set aside", [Bullets(aside)])] if aside else []
    entries = [Entry("coverage", "set aside", "skipped", " ".join(aside))] if aside else []
    if audit.baseline and audit.baseline.stale:
        stale = [
            f"{key.check} in {key.path}" + (f" ({key.place})" if key.place else "") for key in audit.baseline.stale
        ]
        message = f"No longer found: {joined(stale, STALE_SHOWN)}. --update-baseline removes them."
        sections.append(Section(f"Stale baseline entries: {len(stale):,}", [Line(message)], "warning"))
        entries.append(Entry("coverage", "stale baseline entries", "warning", message, audit.baseline.file))
    if audit.not_checked:
        sections.append(Section("Not checked", [Bullets(audit.not_checked)]))
        for number, text in enumerate(audit.not_checked, 1):
            entries.append(Entry("coverage", f"not checked ({number})", "skipped", text))
    if audit.settings_file:
        sections.append(Section("Settings", [Line(f"Read from {audit.settings_file}")]))
    data: dict[str, object] = {"not_checked": audit.not_checked, "settings": audit.settings_file}
    if audit.scan:
        data |= {"ignored": audit.ignored, "baseline": audit.baseline}
    return Part(sections=sections, entries=entries, data=data)


def _set_aside(audit: Audit) -> Iterator[str]:
    if baseline := audit.baseline:
        verb = "was written, and accepts" if baseline.updated else "accepts"
        yield f"The baseline {baseline.file} {verb} {counted(len(baseline.accepted), 'finding')}."
    if audit.ignored:
        checks = joined(dict.fromkeys(finding.check for finding in audit.ignored))
        yield f"Per-path ignores hide {counted(len(audit.ignored), 'finding')} of {checks}."
