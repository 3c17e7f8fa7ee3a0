"""The import rules of docs/extending.md, and the links between the docs."""

import ast
import re

import pytest

from tests.paths import ROOT

TERMINAL = {"rich", "click", "lidaraudit.cli"}
ENGINES = {"torch", "torch_geometric", "lidaraudit.chain", "lidaraudit.replay"}
BANNED = {
    "formats": TERMINAL | ENGINES | {"lidaraudit.config"},
    **dict.fromkeys(("config", "dataset", "checks", "results"), TERMINAL | ENGINES),
    "chain": TERMINAL | {"h5py", "laspy", "pathlib", "lidaraudit.replay"},
    **dict.fromkeys(("replay", "risk", "repair", "live", "cluster", "audit"), TERMINAL),
    "report": ENGINES | {"lidaraudit.cli"},
    "cli": ENGINES,
    "guard.py": {"lidaraudit"},
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}." for alias in node.names)


@pytest.mark.parametrize("part", BANNED)
def test_a_package_keeps_to_its_imports(part):
    place, banned = ROOT / "lidaraudit" / part, tuple(f"{name}." for name in BANNED[part])
    files = [place] if place.is_file() else list(place.rglob("*.py"))
    assert files
    assert [(file.name, name) for file in files for name in imports(file) if name.startswith(banned)] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
