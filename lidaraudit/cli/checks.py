import sys

import click

from lidaraudit.cli.output import terminal, write


@click.command
@click.argument("name", required=False)
@click.option("--format", "style", type=click.Choice(["text", "json"], case_sensitive=False), default="text")
def checks(name: str | None, style: str) -> None:
    """List the checks, or explain one."""
    from lidaraudit.checks.registry import all_checks, find_check
    from lidaraudit.report import catalogue

    chosen = all_checks() if name is None else (find_check(name),)
    if style == "json":
        write(catalogue.checks_json(chosen), sys.stdout)
    else:
        sections = catalogue.listing(chosen) if name is None else [catalogue.explanation(*chosen)]
        write("\n".join(map(terminal().section, sections)), sys.stdout)
