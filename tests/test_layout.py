"""The layout that docs/extending.md describes, and the links between the docs."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

import pytest

from tests.paths import ROOT

LAYERS = [
    *("__main__", "cli", "api", "audit", "report", "repair", "risk", "replay", "checks", "spt", "skeleton", "formats"),
    *("parallel", "results", "settings", "storage", "progress", "wording", "errors", "guard"),
]
TERMINAL = {"rich", "click"}
BANNED = {
    **dict.fromkeys(set(LAYERS) - {"cli", "report"}, TERMINAL),
    **dict.fromkeys(("formats", "checks", "results", "settings"), TERMINAL | {"torch", "torch_geometric"}),
    **dict.fromkeys(("cli", "report"), frozenset({"torch", "torch_geometric"})),
    "skeleton": TERMINAL | {"h5py", "laspy"},
    "guard": {"lidaraudit"},
}
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(file.read_bytes())
    for file in (ROOT / "lidaraudit").rglob("*.py")
}


def imports(module):
    """Every name that it imports, even inside a function or for annotations alone."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}" for alias in node.names)


def own_imports(module):
    names = (name if name in MODULES else name.rpartition(".")[0] for name in imports(module))
    return {name for name in names if name.startswith("lidaraudit.")}


def layer(module):
    return module.split(".")[1]


def classes(module):
    return [node for node in ast.walk(MODULES[module]) if isinstance(node, ast.ClassDef)]


def test_imports_point_down_the_layers():
    pairs = [(module, used) for module in MODULES if "." in module for used in own_imports(module)]
    assert len(pairs) > 100
    assert [(module, used) for module, used in pairs if LAYERS.index(layer(module)) > LAYERS.index(layer(used))] == []


def test_no_modules_import_each_other_in_a_cycle():
    order = TopologicalSorter({module: own_imports(module) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


@pytest.mark.parametrize("part", LAYERS)
def test_a_layer_keeps_to_its_libraries(part):
    modules = [module for module in MODULES if "." in module and layer(module) == part]
    assert modules
    assert [(each, name) for each in modules for name in imports(each) if name.split(".")[0] in BANNED[part]] == []


def test_one_module_holds_the_private_parts_of_hydra():
    private = re.compile(r"(hydra|omegaconf)\.(.*\.)?(_|grammar)")
    assert len({module for module in MODULES if any(map(private.match, imports(module)))}) == 1


def test_every_module_and_class_says_what_it_is_for():
    nodes = {**MODULES, **{f"{module}.{each.name}": each for module in MODULES for each in classes(module)}}
    assert [name for name, node in nodes.items() if not ast.get_docstring(node)] == []


def test_no_class_name_means_two_things():
    names = Counter(each.name for module in MODULES for each in classes(module))
    assert [name for name, count in names.items() if count > 1] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
