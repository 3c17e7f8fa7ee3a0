"""What the report says about the forecast: how likely a crash is, where it comes from, and what to change."""

import shlex
from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any, Literal

from lidaraudit.report.document import Block, Command, Entry, Fields, Line, Note, Part, Section, Table
from lidaraudit.report.json_report import plain
from lidaraudit.report.parts.replay import CAUSES_SHOWN, CLOUDS_SHOWN, SPLIT_NAMES, failure_phrase
from lidaraudit.results.audit import Audit
from lidaraudit.results.risk import Chance, Remedy, RiskResult, RiskVerdict
from lidaraudit.wording import coordinates, counted, how_often, percent, rounded

_REMEDY_KINDS = {"override": "an override", "source": "a change to SPT's source", "data": "a change to the data"}
_TONES: dict[RiskVerdict, Literal["error", "warning", ""]] = {"above": "error", "undecided": "warning", "below": ""}


def describe_risk(audit: Audit) -> Part:
    if (risk := audit.risk) is None:
        return Part()
    tone = _TONES[risk.verdict]
    verdict = list(_verdict(risk, brief=audit.replay is not None))
    sections = [Section("Forecast", [Fields(list(_figures(risk)))], tone)]
    if risk.clouds:
        sections.append(Section("Where the risk comes from", list(_sources(risk)), tone))
    if risk.remedies:
        sections.append(Section("Remedies, cheapest first", list(_remedies(risk)), tone))
    worst = risk.clouds[0].path if risk.clouds and tone else None
    entries = [Entry("risk", "the run's risk of a crash", tone or "passed", " ".join(verdict), worst, audit.too_risky)]
    return Part(verdict, sections, entries=entries, data={"risk": _data(risk)})


def with_interval(chance: Chance, *, shares: bool = False) -> str:
    """The estimate with its interval, or "at most" the upper end when no trial failed. `shares` gives percentages."""
    show = _share if shares else _figure
    high = show(chance.high, ROUND_CEILING)
    if not chance.seen:
        return f"at most {high}"
    low, estimate = show(chance.low, ROUND_FLOOR), show(chance.estimate)
    return estimate if low == high else f"{estimate} ({low} to {high})"


def _figure(value: float, rounding: str | None = None) -> str:
    """Two significant figures. An interval's ends are rounded outwards."""
    return f"{float(Context(2, rounding).create_decimal(f'{value:.9g}')):g}"


def _share(chance: float, rounding: str | None = None) -> str:
    return ">99%" if 0.99 < chance < 1 else f"{_figure(100 * chance, rounding)}%"


def _verdict(risk: RiskResult, *, brief: bool) -> Iterator[str]:
    limit = f"the limit of {100 * risk.max_risk:g}%"
    chance = f"The chance of a crash in {counted(risk.epochs, 'epoch')} is {with_interval(risk.per_run, shares=True)}"
    if risk.verdict == "undecided":
        yield f"{chance}, which may be on either side of {limit}."
    else:
        yield f"{chance}, {'above' if risk.verdict == 'above' else 'within'} {limit}."
    if risk.partitioned:
        yield "That is for an equivalent partition of the raw tiles, and SPT's own may differ a little."
    if risk.verdict != "below" and risk.clouds and not brief:
        yield f"Look first at {risk.clouds[0].path}."
    if cure := next((each for each in risk.remedies if each.per_run.against(risk.max_risk) == "below"), None):
        yield f"The cheapest cure: {cure.summary[0].lower()}{cure.summary[1:]}."


def _figures(risk: RiskResult) -> Iterator[tuple[str, str]]:
    epoch, median = risk.per_epoch, risk.median_epoch or 0
    often = f", {how_often(epoch.estimate, 'epoch')}" if epoch.seen else "; no trial crashed"
    yield "Per epoch", with_interval(epoch) + often
    yield "Per run", f"{with_interval(risk.per_run, shares=True)} over {counted(risk.epochs, 'epoch')}"
    if epoch.seen:
        yield "First crash", f"by epoch {rounded(median)} in half of all runs"
    elif median > risk.epochs:
        yield "First crash", "after the run's end, in most runs"
    yield "Silent", f"{with_interval(risk.silent)} batches an epoch lose a level's edges and raise nothing"
    batches = f"{counted(risk.training_clouds, 'training cloud')} in batches of {risk.batch_size}"
    yield "Batches", f"{batches}; the last batch holds {risk.last_batch}"
    bound = f" and a calculated bound of {_figure(risk.calculated, ROUND_CEILING)} an epoch" if risk.calculated else ""
    yield "Basis", f"{counted(risk.trials, 'trial')}{bound}; 95% intervals; seed {risk.seed}; {risk.seconds:,.1f} s"


def _sources(risk: RiskResult) -> Iterator[Block]:
    # Clouds with a small share are not searched, so 0 would claim too much.
    rows = [
        [str(each.path), percent(each.share), f"{len(each.centres):,}" if each.centres else "none mapped"]
        for each in risk.clouds[:CLOUDS_SHOWN]
    ]
    title = "Cloud" if len(risk.clouds) <= CLOUDS_SHOWN else f"Worst of {counted(len(risk.clouds), 'cloud')}"
    yield Table([title, "Share", "Dangerous centres"], rows)
    for cause in risk.causes[:CAUSES_SHOWN]:
        yield Line(f"{percent(cause.share)} in {SPLIT_NAMES[cause.split]}: {failure_phrase(cause.failure)}")
    if centres := risk.clouds[0].centres:
        yield Line(
            f"The worst centre is at {coordinates(centres[0].world)}. --html and --geojson map them all.", "quiet"
        )


def _remedies(risk: RiskResult) -> Iterator[Block]:
    for number, remedy in enumerate(risk.remedies, 1):
        after = with_interval(remedy.per_run, shares=True)
        heading = f"{number}. {remedy.summary} ({_REMEDY_KINDS[remedy.kind]}), which leaves a risk of {after}"
        is_command = remedy.kind == "override" or remedy.change.startswith("lidaraudit ")
        yield Command(heading, shlex.split(remedy.change)) if is_command else Note(f"{heading}:", remedy.change)


def _chances(of: RiskResult | Remedy) -> dict[str, Any]:
    return {
        "per_epoch": of.per_epoch.value,
        "per_run": of.per_run.value,
        "per_epoch_interval": [of.per_epoch.low, of.per_epoch.high],
        "per_run_interval": [of.per_run.low, of.per_run.high],
        "is_bound": not of.per_run.seen,
    }


def _data(risk: RiskResult) -> dict[str, Any]:
    copied = "epochs max_risk verdict median_epoch calculated trials training_clouds batch_size last_batch seed crs"
    return {
        **_chances(risk),
        **{name: getattr(risk, name) for name in copied.split()},
        "partitioned_clouds": risk.partitioned,
        "silent_per_epoch": risk.silent.value,
        "silent_per_epoch_interval": [risk.silent.low, risk.silent.high],
        "clouds": [
            {"path": cloud.path, "share": cloud.share, "split": cloud.split, "dangerous_centres": len(cloud.centres)}
            for cloud in risk.clouds
        ],
        "causes": risk.causes,
        "remedies": [{**plain(remedy), **_chances(remedy)} for remedy in risk.remedies],
        "seconds": round(risk.seconds, 3),
    }
