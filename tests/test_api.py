import shutil
from pathlib import Path

import pytest

from lidaraudit import api
from tests.paths import ROOT, SAMPLE, SYNTHETIC

CONFIG = SAMPLE / "config.yaml"
QUICK_FORECAST = {"effort": 0.002, "remedies": False}
CRASHING = {"config": CONFIG, "overrides": ["datamodule.dataloader.batch_size=1"], "epochs": 120}


def test_the_example_in_the_docs(capsys):
    shutil.copytree(SAMPLE, "sample_data")
    example = (ROOT / "docs" / "api.md").read_text(encoding="utf-8").split("```python\n")[1].split("```")[0]
    exec(example, {})
    assert "lake.h5" in capsys.readouterr().out
    assert "fails again" in Path("case.html").read_text(encoding="utf-8")


def test_a_run_replays_from_the_clouds_that_its_checks_read():
    def stages(command, **options):
        seen = set()
        command(SAMPLE, config=CONFIG, epochs=1, cache=False, progress=lambda stage, *_: seen.add(stage), **options)
        return seen

    for seen in (stages(api.replay), stages(api.gate, **QUICK_FORECAST)):
        assert "Scanning" in seen and "Reading clouds" not in seen


def test_the_gate_agrees_with_its_two_halves_with_a_cold_or_a_warm_cache():
    gates = [api.gate(SAMPLE, **CRASHING, **QUICK_FORECAST) for _ in range(2)]
    scan, replay = api.scan(SAMPLE, config=CONFIG, cache=False), api.replay(SAMPLE, **CRASHING)
    assert replay.replay.failures
    for gate in gates:
        assert (gate.findings, gate.replay.causes) == (scan.findings, replay.replay.causes)


def test_nothing_is_read_from_or_written_to_the_working_folder_unasked():
    Path("lidaraudit.toml").write_text("not TOML")
    assert api.replay(SAMPLE, **CRASHING).status is api.Status.FAILED
    assert list(Path().iterdir()) == [Path("lidaraudit.toml")]


def test_what_a_short_gate_leaves_out():
    audit = api.gate(SYNTHETIC / "spt2.0" / "town_a.h5", config=CONFIG, epochs=2, **QUICK_FORECAST)
    assert "The config trains for 800 epochs; 2 were asked for." in audit.not_checked
    assert "The val chain was not run: it has no clouds." in audit.not_checked


def test_a_misspelt_keyword():
    with pytest.raises(api.AuditError, match="Did you mean epochs"):
        api.replay(SAMPLE, config=CONFIG, epoch=3)
