"""Renders a report as one HTML page that needs no other file, from the Jinja templates in `templates/`."""

import base64
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from lidaraudit import __version__
from lidaraudit.report.document import Fields
from lidaraudit.report.parts import compose
from lidaraudit.report.parts.replay import case_fields, consequence, failure_phrase, step_table
from lidaraudit.report.plots import centre_maps, dataset_charts, footprint_maps
from lidaraudit.report.superpoints import superpoint_pictures
from lidaraudit.results.audit import Audit
from lidaraudit.results.replay import Case, StepCounts
from lidaraudit.wording import counted, printable, shell

# A case folder may come from elsewhere; ours are a few hundred kilobytes.
MAX_PICTURE_BYTES = 8_000_000


def as_html(audit: Audit) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shell": shell, "counted": counted, "kind": lambda block: type(block).__name__}
    files = audit.scan.files if audit.scan else ()
    charts = dataset_charts(audit.scan) if audit.scan else ()
    view = audit.partition.view if audit.partition else None
    pictures = superpoint_pictures(view) if view else ()
    return environment.get_template("page.html").render(
        version=__version__,
        report=compose(audit),
        findings=audit.findings,
        checks=Counter(finding.check for finding in audit.findings),
        maps=footprint_maps(audit),
        centre_maps=centre_maps(audit.risk) if audit.risk else [],
        unmapped=sum(file.footprint is None for file in files),
        charts=[(title, _data_url("image/svg+xml", svg)) for title, svg in charts],
        superpoints=[(view and view.id, level, _data_url("image/png", png)) for level, png in pictures],
        cases=_cases(audit),
    )


def _cases(audit: Audit) -> list[dict[str, Any]]:
    if audit.reproduction:
        return [_case_view(audit.reproduction.case, audit.reproduction.steps)]
    return [_case_view(case, case.steps) for case in audit.replay.cases] if audit.replay else []


def _case_view(case: Case, steps: Sequence[StepCounts]) -> dict[str, Any]:
    return {
        "title": f"{case.blamed.name}: {failure_phrase(case.failure)}",
        "fields": Fields([("SPT", consequence(case.failure)), *case_fields(case).pairs]),
        "steps": step_table(steps),
        "picture": _picture(case.folder / "map.png") if case.folder else None,
    }


def _picture(file: Path) -> str | None:
    try:
        usable = file.is_file() and not file.is_symlink() and file.stat().st_size <= MAX_PICTURE_BYTES
        return _data_url("image/png", file.read_bytes()) if usable else None
    except OSError:
        return None


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
