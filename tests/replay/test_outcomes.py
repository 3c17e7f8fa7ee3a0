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
from lidaraudit.chain.edges import edge_counts
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from tests.paths import REFERENCE, SYNTHETIC, needs_reference
from tests.replay.support import replayed, stage_of, write_config

MEANS_OVER = 400


def recorded(file, folder, *marks):
    cases = json.loads(file.read_text())["cases"] if file.exists() else []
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


def assert_same_rate(ours, theirs, batches, what):
    pooled = (ours + theirs) / (2 * batches)
    assert abs(ours - theirs) <= 4 * math.sqrt(2 * batches * pooled * (1 - pooled)), (what, ours, theirs)


def assert_same_outcomes(result, case):
    assert result.train.batches == case["batches"]
    for outcome, count in case["outcomes"].items():
        assert_same_rate(result.train.outcomes[outcome], count, case["batches"], outcome)
    assert_same_rate(result.train.silent, case["silent"], case["batches"], "silent")


@CASES
def test_outcomes_agree(case, paths):
    assert_same_outcomes(replayed(paths, case["chain"], epochs=case["batches"], max_cases=0), case)


@pytest.mark.parametrize(("case", "paths"), recorded(SYNTHETIC.parent / "shallow_clouds.json", SYNTHETIC))
def test_outcomes_agree_on_clouds_of_fewer_levels(case, paths):
    """SPT 2.2 and 3 ran these on the same clouds, cut off above level `top`."""
    cloud, kept = read_cloud(paths[0]), range(case["top"] + 1)
    del cloud.levels[case["top"]]["super_index"]
    write_cloud(replace(cloud, levels={at: cloud.levels[at] for at in kept}), Path("shallow.h5"))
    config = write_config(case["chain"], nano=case["nano"])
    assert_same_outcomes(api.replay("shallow.h5", config=config, epochs=case["batches"], max_cases=0).replay, case)


@CASES
def test_exceptions_and_sampled_sizes_agree(case, paths):
    stage = stage_of(paths, case["chain"])
    trials = stage.schedule.trials(0, case["batches"])
    failures = stage.engine.failures(trials)
    raised = Counter(f"{each.failure.raised_in}: {each.failure.exception}" for each in failures)
    for message, count in case["messages"].items():
        if "Error" in message:
            ours = sum(times for text, times in raised.items() if text.startswith(message))
            assert_same_rate(ours, count, case["batches"], message)

    sound = torch.ones(len(trials), dtype=torch.bool)
    sound[[each.trial for each in failures if each.failure.outcome == "broken"]] = False
    if not case["sampled"]:
        assert not sound.any()
        return
    state = next(islice(stage.engine.states(trials[sound][:MEANS_OVER]), stage.engine.chain.judged_at, None))
    counts = [*(state.counts(level) for level in range(4)), *(edge_counts(state, level) for level in (1, 2, 3))]
    ours, theirs = torch.stack(counts, 1).double().numpy(), case["sampled"]
    error = np.sqrt(ours.var(0, ddof=1) / len(ours) + np.square(theirs["std"]) / theirs["batches"])
    assert (np.abs(ours.mean(0) - theirs["mean"]) <= 4 * error).all(), (ours.mean(0), theirs["mean"])
