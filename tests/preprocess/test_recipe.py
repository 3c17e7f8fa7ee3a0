"""Which configs give a recipe, and what is said of the others."""

import pickle
import subprocess
import sys

import pytest

from lidaraudit.spt.config.training import Step
from lidaraudit.spt.preprocess.from_config import recipe_for
from lidaraudit.spt.preprocess.recipe import Recipe
from tests.paths import ROOT
from tests.preprocess.recipes import DALES, config, dales


def test_the_digest_follows_what_shapes_the_skeleton_and_nothing_else():
    recipe = dales()
    assert pickle.loads(pickle.dumps(recipe)) == recipe
    assert dales(DataTo={"device": "cpu"}, RadiusHorizontalGraph={"se_min": 5}).digest == recipe.digest
    wider = dales(RadiusHorizontalGraph={"gap": [5, 30, 90]})
    assert wider.digest == recipe.with_settings(graph_gap=[5, 30, 90]).digest != recipe.digest
    assert wider.setting("graph_gap") == (5, 30, 90)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"steps": []}, "has none"),
        ({"steps": DALES[:9]}, "no CutPursuitPartition"),
        ({"steps": [*DALES[:9], Step("GreedyContourPriorPartition", {"reg": 1, "min_size": 5})]}, "EZ-SP"),
        ({"steps": [Step("MyFilter"), *DALES]}, "--harmless MyFilter"),
        ({"steps": [*DALES[:4], *DALES[3:]]}, "KNN twice"),
        ({"steps": [DALES[3], *DALES]}, "KNN does not follow GridSampling3D"),
        ({"KNN": {"mine": 1}}, "no parameter mine"),
        ({"KNN": {"oversample": True}}, "oversample"),
        ({"KNN": {"k": 5}}, "AdjacencyGraph has k=10"),
        ({"GridSampling3D": {"size": 0}}, "size=0"),
        ({"GridSampling3D": {"mode": "last"}}, "random point"),
        ({"GroundElevation": {"model": "mlp"}}, "trains a network"),
        ({"GroundElevation": {"scale": 0}}, "reads elevation"),
        ({"AddKeysTo": {"keys": ["echo"]}}, "reads echo"),
        ({"AddKeysTo": {"keys": "normal"}, "PointFeatures": {"keys": "normal", "overwrite": False}}, "reads normal"),
        ({"NAGRemoveKeys": {"keys": "sub"}}, "no model of NAGRemoveKeys"),
        ({"CutPursuitPartition": {"cutoff": [10, 30]}}, "cutoff=[10, 30]"),
        ({"RadiusHorizontalGraph": {"gap": [5, 30]}}, "each of the 3 levels"),
        ({"RadiusHorizontalGraph": {"k_min": "one"}}, "could not build"),
    ],
)
def test_what_is_not_modelled_gives_a_reason(changes, words):
    assert words in dales(**changes)


def test_harmless_steps_and_parameters_are_passed_over():
    own = config(steps=[Step("MyLogger"), *DALES], KNN={"mine": 1})
    recipe = recipe_for(own, 3, ["MyLogger", "KNN.mine"], label_ids=range(9))
    assert isinstance(recipe, Recipe) and recipe == dales()


def test_recipes_and_the_runner_load_without_numpy():
    modules = "lidaraudit.spt.preprocess.from_config, lidaraudit.spt.preprocess.runner"
    code = f"import sys, {modules}; assert not {{'numpy', 'torch'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
