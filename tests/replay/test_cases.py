"""Case folders, and running them again."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import laspy
import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.errors import AuditError
from lidaraudit.formats.faults import edge_faults, hierarchy_faults
from lidaraudit.formats.hdf5 import read_cloud
from tests.paths import SAMPLE, SYNTHETIC
from tests.replay.support import clouds, replayed, stock_chain, write_config

STORED = SYNTHETIC.parent / "case-format-1"
EDGE_FEATURES = "OnTheFlyHorizontalEdgeFeatures"


@pytest.fixture
def case():
    """A case as format 1 stores it, which every release must open."""
    shutil.copytree(STORED, "stored")
    Path("stored/clouds").mkdir()
    shutil.copy(clouds("spt2.0", "lake")[0], "stored/clouds/0-lake.h5")
    return Path("stored")


def test_a_stored_case_reproduces_step_for_step(case):
    again = api.reproduce(case).reproduction
    assert again.failure == again.case.failure
    assert again.failure.exception == "TypeError: 'NoneType' object is not subscriptable"
    assert again.steps == again.case.steps


def test_a_case_outlives_its_dataset_and_its_place():
    shutil.copytree(SAMPLE, "données brutes")
    found = api.replay("données brutes", config="données brutes/config.yaml", out="out").replay.cases[0]
    shutil.rmtree("données brutes")
    found.folder.rename("moved")
    assert {path.name for path in Path("moved").iterdir()} == {
        "case.json", "config.yaml", "clouds", "batch.h5", "crop.laz", "map.png",
    }  # fmt: skip
    again = api.reproduce("moved").reproduction
    assert (again.failure, again.steps, again.case.blamed.name) == (found.failure, found.steps, "lake.h5")


@pytest.mark.parametrize("layout", ["spt2.0", "spt2.1", "spt3"])
def test_each_case_holds_the_batch_that_failed(layout):
    result = replayed(clouds(layout, "sliver_panoptic"), stock_chain(r=6), epochs=200, out="out")
    assert len(result.cases) >= 3
    for case in result.cases:
        batch, last = read_cloud(case.folder / "batch.h5"), case.steps[-1]
        edges = [batch.array(level, "edge_index") for level in batch.levels]
        assert batch.layout == read_cloud(case.clouds[0]).layout
        assert tuple(batch.counts.values()) == last.nodes
        assert tuple(None if each is None else each.shape[1] for each in edges) == last.edges
        assert not list(edge_faults(batch))
        assert all(layout == "spt3" and "not linked" in fault.message for fault in hierarchy_faults(batch))
        crop = laspy.read(case.folder / "crop.laz")
        assert np.abs(crop.xyz - batch.pos(0) - batch.offset).max() < 0.001
        assert api.reproduce(case.folder).reproduction.failure == case.failure


def test_centres_and_kept_nodes_are_those_of_the_source_cloud():
    case = replayed(clouds("spt2.0", "lake"), stock_chain(r=6), epochs=20, out="out").cases[0]
    lake, saved = read_cloud(case.blamed), json.loads((case.folder / "case.json").read_text())
    world = lake.pos(1) + lake.offset
    for kept in saved["kept"]:
        centre = saved["centres"][kept["crop"]]["world"]
        assert np.linalg.norm(world - centre, axis=1).min() < 1e-6
        assert np.linalg.norm(world[kept["nodes"]["1"]] - centre, axis=1).max() < 6


def test_cases_are_limited_share_their_clouds_and_are_not_written_twice():
    source = clouds("spt2.0", "lake")
    Path("out/case-001").mkdir(parents=True)
    Path("out/case-001/notes.txt").write_text("mine")
    runs = [replayed(source, stock_chain(r=6), epochs=100, out="out", max_cases=2) for _ in range(2)]
    assert len(runs[0].causes) > 2
    assert [[case.folder.name for case in run.cases] for run in runs] == [["case-002", "case-003"]] * 2
    assert sorted(path.name for path in Path("out").iterdir()) == ["case-001", "case-002", "case-003"]
    first, second = Path("out").glob("*/clouds/*")
    assert first.samefile(second)
    assert not first.samefile(source[0])


def test_two_runs_can_share_a_folder():
    config = write_config(stock_chain(r=6))

    def run(seed):
        return api.replay(clouds("spt2.0", "lake"), config=config, seed=seed, out="out", max_cases=2).replay.cases

    with ThreadPoolExecutor(2) as pool:
        cases = [case for each in pool.map(run, (1, 2)) for case in each]
    assert len({case.folder for case in cases}) == 4
    assert [api.reproduce(case.folder).reproduction.steps for case in cases] == [case.steps for case in cases]


@pytest.mark.parametrize("out", ["out", "x" * 300], ids=["a file", "too long a name"])
def test_a_case_that_cannot_be_saved_is_still_reported(out):
    Path("out").write_text("a file")
    result = replayed(clouds("spt2.0", "lake"), stock_chain(r=1), out=out, max_cases=1)
    assert result.failures == 10
    assert any("was not saved" in sentence for sentence in result.not_checked)


def test_a_case_passes_once_its_cloud_is_mended(case):
    shutil.copy(clouds("spt2.0", "town_a")[0], case / "clouds/0-lake.h5")
    audit = api.reproduce(case)
    assert audit.passed
    assert "is not the cloud that the case was saved with" in audit.not_checked[0]


@pytest.mark.parametrize("name", ["case.json", "config.yaml", "clouds/0-lake.h5"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:90])])
def test_a_damaged_case_is_an_error_that_names_the_file(case, name, damage):
    damage(case / name)
    with pytest.raises(AuditError, match=Path(name).name):
        api.reproduce(case)


@pytest.mark.parametrize("name", ["case.json", "clouds/0-lake.h5"])
def test_a_pipe_in_a_case_is_refused_and_not_waited_for(case, name):
    (case / name).unlink()
    os.mkfifo(case / name)
    with pytest.raises(AuditError, match=f"{name}: it is not a regular file"):
        api.reproduce(case)


def test_any_wrong_value_in_a_case_gives_a_verdict_or_a_clear_error(case):
    data, answers = json.loads((case / "case.json").read_text()), set()
    wrong = [None, -1, 1e400, "x", [[]], {"file": "../../x"}, [{"file": "/etc/hostname", "path": "a", "sha256": ""}]]
    for key in ("format", "split", "epoch", "outcome", "level", "clouds", "blamed", "centres", "steps", "harmless"):
        for value in wrong:
            (case / "case.json").write_text(json.dumps(data | {key: value}))
            try:
                answers.add(api.render(api.reproduce(case), "text")[:4])
            except AuditError as error:
                assert "case.json" in str(error)
    assert answers == {"FAIL"}


NEXT_STEP = """
import sys
sys.path.insert(0, sys.argv[1])
from src.data import NAG
from src import transforms
nag = transforms.NAGCast()(NAG.load(sys.argv[2]))
try:
    getattr(transforms, sys.argv[3])(**({"by_size": True} if sys.argv[3] == "SampleSegments" else {}))(nag)
except Exception as error:
    print(f"{type(error).__name__}: {error}")
"""


@pytest.mark.parametrize(
    ("generation", "layout", "r", "raised_in"),
    [(2, "spt2.1", 50, EDGE_FEATURES), (3, "spt3", 50, EDGE_FEATURES), (3, "spt3", 900, "SampleSegments")],
)
def test_spt_itself_fails_on_the_saved_batch(generation, layout, r, raised_in):
    checkout, python = os.environ.get(f"LIDARAUDIT_SPT{generation}"), os.environ.get("LIDARAUDIT_SPT_PYTHON")
    if not (checkout and python):
        pytest.skip("needs an SPT checkout")
    result = replayed(clouds(layout, "lake"), stock_chain(r=r), epochs=1000, out="out")
    case = next(case for case in result.cases if case.failure.raised_in == raised_in)
    command = [python, "-c", NEXT_STEP, checkout, case.folder / "batch.h5", raised_in]
    assert subprocess.run(command, capture_output=True, text=True).stdout.strip() == case.failure.exception
