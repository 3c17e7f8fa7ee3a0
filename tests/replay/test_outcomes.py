"""The replay against what SPT itself did. Four standard errors is a mismatch."""

import json
import math
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from lidaraudit import api
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from lidaraudit.replay.run import BatchCounter
from lidaraudit.results.replay import Tally
from lidaraudit.skeleton.selection import edge_counts
from tests.paths import REFERENCE, SYNTHETIC, needs_reference
from tests.replay.support import prepared_split, replayed, write_config

MEANS_OVER = 400
LEAST_EXPECTED = 25
"""Of the rarest outcome that SPT recorded, so that none at all is over four standard errors away."""

PINNED = json.loads((SYNTHETIC.parent / "pinned_outcomes.json").read_text())
"""Our own counts for seed 0. Saved cases depend on a seed's draws, so these must never change."""


def recorded(file, folder, *marks):
    """Only the reference data may be absent, and only as a whole."""
    if marks and not REFERENCE.is_dir():
        return [pytest.param(None, None, id="reference", marks=marks)]
    cases = json.loads(file.read_text())["cases"]
    assert cases, file
    return [
        pytest.param(case, [folder / name for name in case["batch"]], id=case["name"], marks=marks) for case in cases
    ]


CASES = pytest.mark.parametrize(
    ("case", "paths"),
    [
        *recorded(SYNTHETIC / "outcomes.json", SYNTHETIC),
        # Chains in other orders and at other levels, recorded in the same way from SPT 2.2 and 3.
        *recorded(SYNTHETIC.parent / "unusual_chains.json", SYNTHETIC),
        *recorded(REFERENCE / "real" / "outcomes.json", REFERENCE / "real", needs_reference),
    ],
)


def batches_for(case):
    """More than SPT ran, where one of its results is too rare to tell from none."""
    counts = [*case["outcomes"].values(), case["silent"], *case.get("messages", {}).values()]
    return case["batches"] * math.ceil(LEAST_EXPECTED / min(filter(None, counts)))


def assert_same_rate(ours, batches, theirs, case, what):
    pooled = (ours + theirs) / (batches + case["batches"])
    error = math.sqrt(pooled * (1 - pooled) * (1 / batches + 1 / case["batches"]))
    assert abs(ours / batches - theirs / case["batches"]) <= 4 * error, (what, ours, batches, theirs)


def assert_same_outcomes(tally, case):
    assert tally.batches == batches_for(case)
    for outcome, count in case["outcomes"].items():
        assert_same_rate(tally.outcomes[outcome], tally.batches, count, case, outcome)
    assert_same_rate(tally.silent, tally.batches, case["silent"], case, "silent")


@pytest.mark.parametrize("file", ["synthetic/outcomes.json", "unusual_chains.json", "shallow_clouds.json"])
def test_an_engine_that_never_fails_would_not_agree(file):
    cases = json.loads((SYNTHETIC.parent / file).read_text())["cases"]
    failing = [case for case in cases if case["outcomes"]["ok"] < case["batches"]]
    assert failing
    for case in failing:
        batches = batches_for(case)
        with pytest.raises(AssertionError):
            assert_same_outcomes(Tally(1, batches, {"ok": batches, "edgeless": 0, "broken": 0}, 0, {}), case)


def test_a_missing_record_is_not_taken_for_no_cases():
    with pytest.raises(FileNotFoundError):
        recorded(SYNTHETIC / "absent.json", SYNTHETIC)


@pytest.mark.parametrize(("case", "paths"), recorded(SYNTHETIC.parent / "shallow_clouds.json", SYNTHETIC))
def test_outcomes_agree_on_clouds_of_fewer_levels(case, paths):
    """SPT 2.2 and 3 ran these on the same clouds, cut off above level `top`."""
    cloud, kept = read_cloud(paths[0]), range(case["top"] + 1)
    del cloud.levels[case["top"]]["super_index"]
    write_cloud(replace(cloud, levels={at: cloud.levels[at] for at in kept}), Path("shallow.h5"))
    config = write_config(case["chain"], nano=case["nano"])
    audit = api.replay("shallow.h5", config=config, epochs=batches_for(case), max_cases=0)
    assert_same_outcomes(audit.replay.train, case)


@CASES
def test_outcomes_exceptions_and_sampled_sizes_agree(case, paths, monkeypatch):
    failures, count_failure = [], BatchCounter.add_failure
    monkeypatch.setattr(BatchCounter, "add_failure", lambda *given: failures.append(given[1]) or count_failure(*given))
    tally = replayed(paths, case["chain"], epochs=batches_for(case), max_cases=0).train
    assert_same_outcomes(tally, case)
    assert {**tally.outcomes, "silent": tally.silent} == PINNED[case["name"]]

    prepared = prepared_split(paths, case["chain"])
    specs = prepared.schedule.specs(0, batches_for(case))
    raised = Counter(f"{each.failure.raised_in}: {each.failure.exception}" for each in failures)
    for message, count in case["messages"].items():
        if "Error" in message:
            ours = sum(times for text, times in raised.items() if text.startswith(message))
            assert_same_rate(ours, len(specs), count, case, message)

    sound = torch.ones(len(specs), dtype=torch.bool)
    sound[[each.epoch for each in failures if each.failure.outcome == "broken"]] = False
    if not case["sampled"]:
        assert not sound.any()
        return
    state = next(islice(prepared.engine.states(specs[sound][:MEANS_OVER]), prepared.engine.chain.judged_at, None))
    counts = [*(state.counts(level) for level in range(4)), *(edge_counts(state, level) for level in (1, 2, 3))]
    ours, theirs = torch.stack(counts, 1).double().numpy(), case["sampled"]
    error = np.sqrt(ours.var(0, ddof=1) / len(ours) + np.square(theirs["std"]) / theirs["batches"])
    assert (np.abs(ours.mean(0) - theirs["mean"]) <= 4 * error).all(), (ours.mean(0), theirs["mean"])
