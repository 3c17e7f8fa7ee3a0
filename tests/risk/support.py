"""Clouds whose chance of failing is known exactly, and ways to forecast and replay them."""

import itertools
import math
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
from attrs import evolve

from lidaraudit.formats.cloud import Children, Cloud, Layout
from lidaraudit.formats.hdf5 import write_cloud
from lidaraudit.progress import quiet
from lidaraudit.replay.inputs import open_run
from lidaraudit.replay.prepare import prepare_run
from lidaraudit.risk.forecast import forecast
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.dataset.discover import discover
from tests.replay.support import write_config

LAYOUTS = {2: Layout.SPT_2_1, 3: Layout.SPT_3}
OFFSET = np.array([500_000.0, 4_500_000.0, 100.0])


def constructed(path, generation, xy, edges):
    """Each node has one child, so the three levels are alike."""
    pos, own = np.pad(np.float32(xy), ((0, 0), (0, 1))), np.arange(len(xy))
    levels = {0: {"pos": pos, "super_index": own, "pos_offset": OFFSET}}
    for level in (1, 2, 3):
        levels[level] = {"pos": pos, "sub": Children(np.arange(len(own) + 1), (own,))}
        levels[level] |= {"edge_index": np.array(edges, np.int64).reshape(-1, 2).T}
        levels[level] |= {"super_index": own} if level < 3 else {}
        levels[level] |= features(len(own), levels[level]["edge_index"].shape[1])
    stored = {level: frozenset(keys) for level, keys in levels.items()}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_cloud(Cloud(LAYOUTS[generation], levels, dict.fromkeys(levels, len(own)), stored), Path(path))
    return Path(path)


def features(nodes, edges):
    """What the edge features and the loss read."""
    shapes = {f"log_{name}": np.ones((nodes, 1), "f4") for name in ("length", "surface", "volume", "size")}
    labels = np.tile([1, 0], (nodes, 1))
    return {**shapes, "normal": np.ones((nodes, 3), "f4"), "y": labels, "edge_attr": np.ones((edges, 7), "f4")}


def huddle(nodes):
    return np.random.default_rng(0).random((nodes, 2)) * 10


def cliques(nodes):
    """Of four nodes each. The stock draws keep half of the nodes, so some clique keeps two."""
    return [pair for first in range(0, nodes - 3, 4) for pair in itertools.combinations(range(first, first + 4), 2)]


def with_strays(path, generation, nodes, strays):
    """The last nodes stand alone, so a batch fails when every crop is on one of them."""
    xy = [*huddle(nodes - strays), *((200.0 * (stray + 1), 0.0) for stray in range(strays))]
    return constructed(path, generation, xy, cliques(nodes - strays))


def all_strays(nodes, strays, crops):
    return math.comb(strays, crops) / math.comb(nodes, crops)


def with_pairs(path, generation, nodes, pairs):
    """Every crop takes all of it, and only the draws can leave it with no edge."""
    return constructed(path, generation, huddle(nodes), np.arange(2 * pairs))


def no_pair_left(nodes, pairs, kept):
    terms = ((-1) ** j * math.comb(pairs, j) * math.comb(nodes - 2 * j, kept - 2 * j) for j in range(pairs + 1))
    return float(Fraction(sum(terms), math.comb(nodes, kept)))


def prepared_run(paths, chain, batch_size=1, trainer=None, **options):
    config, settings = load_config(write_config(chain, batch_size, trainer)), Settings(**options)
    with open_run(discover(paths, config=config), config, settings) as inputs:
        return prepare_run(inputs)


def forecast_of(run, epochs=800, last_batches=(), progress=quiet, **options):
    inputs = replace(run.inputs, settings=evolve(run.inputs.settings, epochs=epochs, **options), progress=progress)
    return forecast(replace(run, inputs=inputs), map_centres=False, last_batches=last_batches)


def plainly(run, epochs):
    """The share of epochs that crash, and the silent batches per epoch."""
    prepared = run.by_split["train"]
    failures = prepared.engine.failures(prepared.schedule.specs(0, epochs))
    crashed = {each.spec // prepared.schedule.per_epoch for each in failures if not each.failure.silent}
    return len(crashed) / epochs, sum(each.failure.silent for each in failures) / epochs
