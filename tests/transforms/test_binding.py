import pytest

from lidaraudit.spt.config.training import Step
from lidaraudit.spt.transforms import UnknownTransformError, bind


def test_defaults_are_those_of_the_generation():
    step = Step("SampleRadiusSubgraphs", {"k": 4})
    shared = {"r": 2, "i_level": 1, "k": 4, "by_size": False, "by_class": False, "use_batch": True, "disjoint": False}
    assert bind(step, 2).params == shared
    assert bind(step, 3).params == shared | {"k_max": 10000, "cylindrical": False}


@pytest.mark.parametrize(("generation", "second"), [(2, "i_level"), (3, "k_max")])
def test_lparams_go_by_position(generation, second):
    bound = bind(Step("SampleRadiusSubgraphs", lparams=(50, 7)), generation)
    assert (bound.params["r"], bound.params[second]) == (50, 7)


def test_only_whole_counts_become_integers():
    params = bind(Step("NAGRestrictSize", {"num_nodes": [1e6, 2.5], "num_edges": 1e3}), 2).params
    assert repr((params["num_nodes"], params["num_edges"])) == "([1000000, 2.5], 1000)"
    assert repr(bind(Step("SampleSegments", {"ratio": 0.0}), 2).params["ratio"]) == "0.0"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Step("SampleSegmnets"), "Did you mean SampleSegments.*--harmless SampleSegmnets"),
        (Step("nagcast"), "Did you mean NAGCast"),
        (Step("QuantizePointCoordinates", {"size": 1}), "SPT 2 has no transform"),
        (Step("SampleSegments", {"ration": 1}), "Did you mean ratio.*--harmless SampleSegments.ration"),
        (Step("SampleRadiusSubgraphs", {"cylindrical": True}), "no parameter cylindrical in SPT 2"),
        (Step("NodeSize", lparams=(0, 1)), "lparams has 2"),
        (Step("NodeSize", {"low": 0}, (0,)), "low twice"),
        (Step("NAGTo"), "needs the parameter device"),
    ],
)
def test_a_step_that_spt_cannot_build(step, message):
    with pytest.raises(UnknownTransformError, match=message):
        bind(step, 2)


def test_harmless_names():
    assert bind(Step("Mine"), 3, ["Mine"]) is None
    for name in ("log", "NodeSize.log"):
        assert bind(Step("NodeSize", {"log": 1}), 3, [name]).params == {"low": 0}


def test_a_stock_transform_or_parameter_cannot_be_declared_away():
    assert bind(Step("SampleSegments", {"ratio": 0.5}), 3, ["SampleSegments", "ratio"]).params["ratio"] == 0.5


def test_torch_geometric_transforms_are_known():
    step = Step("RandomJitter", {"translate": 0.1})
    assert (bind(step, 3).name, bind(step, 3).params) == (step.name, step.params)
    assert bind(step, 3, ["RandomJitter"]) is None
