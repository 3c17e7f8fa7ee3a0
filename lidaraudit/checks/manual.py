"""Write docs/checks.md from the registry: `python -m lidaraudit.checks.manual > docs/checks.md`."""

from dataclasses import fields

from lidaraudit.checks.registry import SCOPE_TITLES, all_checks
from lidaraudit.settings.thresholds import Thresholds

_INTRODUCTION = """\
<!-- Made by `python -m lidaraudit.checks.manual > docs/checks.md`. Edit the checks' docstrings, not this page. -->

# Checks

`lidaraudit scan` and `lidaraudit gate` run these checks, and `lidaraudit checks NAME` explains one. An **error** stops
or corrupts training. A **warning** is a judgement, with a [threshold](#thresholds) that you can set. A check that
cannot run, as for want of a config, is listed as skipped. The **essential** checks are also made by `replay`, `risk`
and `fix`, on every cloud of the run.

Each file is decoded once, and every point is read. A worker keeps the positions of up to 16 million points in memory
and the rest in `TMPDIR`, at 12 bytes a point. The checks of a tile's shape use a grid of up to 3 million occupied
cells; a tile that is more scattered than that is listed as not checked. What was measured is cached in
`LIDARAUDIT_CACHE_DIR`, or else in the user's cache folder, until the file, the settings or lidaraudit change."""


def manual() -> str:
    checks = all_checks()
    rows = (
        f"| [`{check.name}`](#{check.name}) | {check.severity} | {'yes' * check.essential} | {check.summary} |"
        for check in checks
    )
    blocks = [_INTRODUCTION, "\n".join(("| Check | At worst | Essential | Fires when |", "|---|---|---|---|", *rows))]
    for scope, title in SCOPE_TITLES.items():
        blocks.append(f"## {title}")
        for check in (check for check in checks if check.scope == scope):
            blocks += [f"### {check.name}", check.documentation, f"**What to do.** {check.advice}"]
    limits = ["| Threshold | Default | Check |", "|---|---|---|"]
    for field in fields(Thresholds):
        users = ", ".join(f"`{check.name}`" for check in checks if f"`{field.name}`" in check.documentation)
        limits.append(f"| `{field.name}` | {field.default:,} | {users} |")
    blocks += ["## Thresholds", "Set one with `--threshold NAME=VALUE`, or in the settings file.", "\n".join(limits)]
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(manual())
