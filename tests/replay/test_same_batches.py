"""A seed gives the same batches and verdicts, however the work is cut up and wherever it runs."""

from dataclasses import dataclass, replace

import pytest
import torch

from lidaraudit.errors import DeviceError
from lidaraudit.risk.thinning import thinning_of
from lidaraudit.skeleton import engine as engine_module
from lidaraudit.skeleton.batches import BatchSpecs
from lidaraudit.skeleton.crops import Crop, RadiusCrop
from lidaraudit.skeleton.engine import Engine, Pacer
from lidaraudit.skeleton.ragged import Workspace
from lidaraudit.skeleton.skeletons import Skeletons
from tests.replay.support import FEATURES, SEGMENTS, VOXELS, city, clouds, prepared_split, step, stock_chain

CHAINS = {
    "stock": stock_chain(r=9),
    "joined": stock_chain(r=7, k=3, disjoint=False, by_size=True, by_class=True),
    "hops": [step("SampleEdges", n_min=1, n_max=2), step("SampleKHopSubgraphs", hops=4, k=2), SEGMENTS, FEATURES],
    "caps": [*stock_chain(r=30)[:-1], step("NAGRestrictSize", level="all", num_nodes=25, num_edges=9), FEATURES],
}
each_chain = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
each_layout = pytest.mark.parametrize("layout", ["spt2.0", "spt3"])


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@each_chain
@each_layout
def test_chunks_threads_and_memory_change_nothing(layout, chain, threads):
    prepared = prepared_split(clouds(layout, "sliver", "lake"), chain)
    specs = prepared.schedule.specs(0, 150)
    expected = prepared.engine.failures(specs)
    assert 5 < len(expected) < 150
    for count, budget in ((1, 3 << 20), (3, 4 << 30)):
        threads(count)
        assert Engine(prepared.engine.chain, prepared.engine.skeletons, budget).failures(specs) == expected
    alone = [
        (at, each.failure, each.centres) for at in range(25) for each in prepared.engine.failures(specs[at : at + 1])
    ]
    assert alone == [(each.spec, each.failure, each.centres) for each in expected if each.spec < 25]


def test_another_seed_gives_other_batches():
    stages = [prepared_split(clouds("spt2.0", "lake"), CHAINS["stock"], seed=seed) for seed in (0, 1)]
    first, second = (prepared.engine.failures(prepared.schedule.specs(0, 50)) for prepared in stages)
    assert first != second


@each_chain
@each_layout
def test_no_tensor_is_made_on_the_default_device(layout, chain):
    """Stands in for a GPU: a tensor that ignores the engine's device lands on "meta", and the run fails."""
    prepared = prepared_split(clouds(layout, "sliver", "lake"), chain)
    expected = prepared.engine.failures(prepared.schedule.specs(0, 30))
    with torch.device("meta"):
        assert prepared.engine.failures(prepared.schedule.specs(0, 30)) == expected


def capped(nodes):
    return step("NAGRestrictSize", num_nodes=nodes)


LARGE_CHAINS = {
    "one crop": stock_chain(r=90, k=1),
    "joined": stock_chain(r=80, k=2, disjoint=False),
    "capped": [*stock_chain(r=90)[:-1], capped(1500), FEATURES],
    "cap first": [*stock_chain(r=90)[:2], capped(3000), SEGMENTS, FEATURES],
    "no crop": [SEGMENTS, capped(4000), FEATURES],
    "copies": [*stock_chain(r=-1)[1:-1], capped(7000), FEATURES],
    "nearly all": stock_chain(r=330),
    "twice": [*stock_chain(r=100)[:-1], step("SampleSegments", ratio=[0.1, 0, 0.05]), FEATURES],
    "heavy": [VOXELS, stock_chain(r=120)[1], step("SampleSegments", ratio=0.45, by_class=True), FEATURES],
}


@pytest.mark.parametrize("chain", LARGE_CHAINS.values(), ids=LARGE_CHAINS)
@each_layout
def test_the_shortcut_changes_no_verdict(layout, chain):
    """On a cloud with so few top-level edges that batches fail, next to others that the shortcut proves."""
    prepared = prepared_split([city(layout, "city.h5", top_edges=0.02)], chain)
    specs = prepared.schedule.specs(0, 200)
    plain = Engine(prepared.engine.chain, prepared.engine.skeletons, 1 << 30, shortcuts=False)
    assert prepared.engine.failures(specs) == plain.failures(specs)


@dataclass(frozen=True)
class NewCrop(Crop):
    inner: RadiusCrop
    is_local = True

    def around(self, batches, centres):
        return self.inner.around(batches, centres)


def test_a_new_kind_of_crop_gets_no_proof():
    prepared = prepared_split(clouds("spt2.0", "town_a", "town_b"), stock_chain(r=3))
    known, specs = prepared.engine, prepared.schedule.specs(0, 60)

    def wrapped(action):
        return NewCrop(action.draw, action.disjoint, action) if isinstance(action, RadiusCrop) else action

    steps = tuple(replace(each, actions=tuple(map(wrapped, each.actions))) for each in known.chain.steps)
    new = Engine(replace(known.chain, steps=steps), known.skeletons, known.budget)

    assert new.failures(specs) == known.failures(specs) != []
    assert thinning_of(prepared) is not None
    assert thinning_of(replace(prepared, engine=new)) is None


@each_layout
@pytest.mark.parametrize("cap", [0, 2500])
def test_the_shortcut_proves_healthy_batches(layout, cap):
    prepared = prepared_split([city(layout, "city.h5")], [*stock_chain(r=90)[:-1], capped(cap), FEATURES])
    start = prepared.engine.start(prepared.schedule.specs(0, 100), Workspace())
    with torch.device("meta"):
        proved = [shortcut.proves(start) for shortcut in prepared.engine.shortcuts]
    assert torch.stack(proved).any(0).sum() >= 80


@each_layout
def test_the_shortcut_proves_healthy_batches_of_small_clouds(layout):
    prepared = prepared_split(clouds(layout, "town_a", "town_b", "birds", "sliver"), stock_chain(k=4))
    start = prepared.engine.start(prepared.schedule.specs(0, 100), Workspace())
    assert prepared.engine.shortcuts[-1].proves(start).sum() >= 80


SMALL_CHAINS = {
    "covers most of a cloud": stock_chain(r=90, k=1),
    "joined": stock_chain(r=90, k=1, disjoint=False),
    "drops nothing at times": [*stock_chain(r=50)[:2], step("SampleSegments", ratio=0.012, by_size=True), FEATURES],
    "capped": [*stock_chain(r=90, k=1)[:-1], capped(700), FEATURES],
}


@pytest.mark.parametrize("chain", SMALL_CHAINS.values(), ids=SMALL_CHAINS)
def test_the_shortcut_proves_no_batch_whose_links_break(chain):
    prepared = prepared_split(clouds("spt3", "town_a"), chain)
    specs = prepared.schedule.specs(0, 200)
    plain = Engine(prepared.engine.chain, prepared.engine.skeletons, 1 << 30, shortcuts=False)
    failed = [each.spec for each in plain.failures(specs)]
    proved = prepared.engine.shortcuts[-1].proves(prepared.engine.start(specs, Workspace()))
    assert failed
    assert proved.any()
    assert not proved[failed].any()


def test_a_batch_too_large_for_one_of_many_threads_gets_the_whole_budget(threads, monkeypatch):
    monkeypatch.setattr(engine_module, "_LEAST_PER_THREAD", 1)
    prepared = prepared_split(clouds("spt2.0", "sliver", "lake"), [step("SampleSegments", ratio=0.9), FEATURES])
    specs, workspace = prepared.schedule.specs(0, 70), Workspace()
    list(prepared.engine.states(specs[:1], workspace))
    threads(8)
    tight = Engine(prepared.engine.chain, prepared.engine.skeletons, workspace.peak * engine_module.BYTES_PER_ROW)
    assert tight.failures(specs) == prepared.engine.failures(specs) != []


def test_a_device_that_runs_out_of_memory_takes_fewer_batches_at_a_time():
    def work(piece, workspace):
        workspace.claim(len(piece))
        if len(piece) > room:
            raise torch.cuda.OutOfMemoryError
        return piece.streams.tolist()

    specs = BatchSpecs(torch.zeros(100, 1, dtype=torch.int64), torch.arange(100))
    room = 5
    pieces = Pacer(1 << 30, torch.device("cpu")).map(work, specs)
    assert [stream for _, streams in pieces for stream in streams] == list(range(100))
    room = 0
    with pytest.raises(DeviceError, match="no room for a single batch"):
        list(Pacer(1 << 30, torch.device("cpu")).map(work, specs))


def test_splits_share_one_copy_of_the_skeletons_on_a_device():
    skeletons = prepared_split(clouds("spt3", "lake"), CHAINS["stock"]).engine.skeletons
    first, second = (Skeletons(skeletons.archive, skeletons.keys, torch.device("meta")) for _ in range(2))
    assert first.levels[1]["pos"] is second.levels[1]["pos"]
    assert first.levels[1]["pos"].is_meta
    assert not skeletons.levels[1]["pos"].is_meta
