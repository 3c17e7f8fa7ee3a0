"""Parameters on which SPT raises or makes NaN, and their neighbours on which it does not."""

import pytest

from lidaraudit.errors import AuditError
from tests.transforms.rig import CAST, FEATURES, LOOPS, changed, cloud, run_one, step, with_colours, with_grey_green

SEVERAL = ["linearity", "elevation"]


@pytest.mark.parametrize(
    ("chain", "in_spt_2", "in_spt_3"),
    [
        ([step("NAGDropoutRows", key=SEVERAL)], "TypeError", "AssertionError"),
        ([step("NAGDropoutRows", key=["linearity"])], "TypeError", None),
        ([step("NAGDropoutRows", key=SEVERAL, p=0)], None, None),
        ([step("NAGDropoutColumns", key=SEVERAL)], "TypeError", None),
        ([step("NAGDropoutColumns", key="intensity")], "IndexError", "IndexError"),
        ([step("NAGDropoutColumns", key=["absent", "intensity"])], "TypeError", None),
        ([step("NAGDropoutColumns", key="normal", level="4-")], "IndexError", None),
        ([step("NAGDropoutColumns", key="y", to_mean=True)], "RuntimeError", "RuntimeError"),
        ([step("NAGJitterKey", key=SEVERAL)], "TypeError", None),
        ([step("NAGJitterKey", key="absent")], None, None),
        ([step("NAGJitterKey", key="absent", strict=True)], "ValueError", "ValueError"),
        ([FEATURES, step("NAGJitterKey", key="pos", sigma=[0.1, 0.1])], "IndexError", "IndexError"),
        ([step("NAGAddKeysTo", keys="rgb")], "Exception", "Exception"),
        ([step("NAGAddKeysTo", keys="rgb", strict=False)], None, "RuntimeError"),
        ([step("NAGAddKeysTo", keys="linearity", to="intensity", level=0)], None, "RuntimeError"),
        ([step("NAGAddKeysTo", keys="edge_attr", level=1)], "Exception", "Exception"),
        ([step("NAGRemoveKeys", keys="absent", strict=True)], "Exception", "Exception"),
        ([step("NAGRemoveKeys", keys="y", level=4)], "IndexError", "IndexError"),
        ([step("NAGRemoveKeys", keys="y", level="5-")], None, "AssertionError"),
        ([step("NAGCast", fp_dtype="double")], "RuntimeError", None),
        ([FEATURES, step("RandomAnisotropicScale")], "AssertionError", "AssertionError"),
        ([LOOPS, FEATURES], "AssertionError", "AssertionError"),
        ([step("OnTheFlyVerticalEdgeFeatures")], "AssertionError", "AssertionError"),
        ([step("OnTheFlyVerticalEdgeFeatures", keys=["centroid_dist"])], None, None),
        ([step("OnTheFlyInstanceGraph", level=3, radius=-100)], "RuntimeError", "RuntimeError"),
        ([step("OnTheFlyInstanceGraph", radius=1e-4, adjacency_mode="radius-centroid")], None, None),
        ([step("NAGPropagatePointInstances", strict=True)], "ValueError", "ValueError"),
    ],
)
def test_a_step_raises_where_spt_does(chain, in_spt_2, in_spt_3):
    for generation, exception in ((2, in_spt_2), (3, in_spt_3)):
        failure = run_one(cloud("sliver", generation), CAST, *chain).failure
        seen = failure and (failure.outcome, failure.step, failure.exception.partition(":")[0])
        assert seen == (exception and ("broken", chain[-1]["transform"], exception))


def test_contrast_makes_nan_of_a_constant_channel():
    contrast = step("NAGColorAutoContrast", p=1.0, blend=1.0)
    colours = run_one(changed(cloud("sliver"), "a.h5", with_colours), CAST, contrast)[0].rgb
    assert (colours.amin(0).tolist(), colours.amax(0).tolist()) == ([0, 0, 0], [1, 1, 1])
    failure = run_one(changed(cloud("sliver"), "b.h5", with_grey_green), CAST, contrast).failure
    assert (failure.step, failure.level, failure.key, failure.exception) == ("NAGColorAutoContrast", 0, "rgb", "")


@pytest.mark.parametrize(
    ("last", "key"),
    [
        (step("NAGRemoveKeys", keys="super_index"), "super_index"),
        (step("NAGAddKeysTo", keys="edge_attr", level=1, strict=False), "x"),
        (step("NAGAddKeysTo", keys="normal", to="edge_attr", level=1), "normal"),
        (step("NAGCast", int_dtype="long"), "super_index"),
    ],
)
def test_a_step_that_leaves_the_shapes_inconsistent_is_named(last, key):
    failure = run_one(cloud("sliver"), FEATURES, last).failure
    assert (failure.step, failure.key) == (last["transform"], key)


def test_a_nano_model_has_no_voxels_to_centre_on():
    assert run_one(cloud("sliver"), FEATURES, step("CenterPosition"), nano=True).failure.step == "CenterPosition"
    assert run_one(cloud("sliver"), FEATURES, step("CenterPosition"))[0].pos.mean(0).abs().max() < 1e-3


@pytest.mark.parametrize(
    "bad",
    [
        step("RandomAxisFlip", p=1),
        step("RandomAnisotropicScale", delta=[0.1, 0.1]),
        step("NAGJitterKey"),
        step("NAGColorNormalize", std=[1, 0, 1]),
        step("NAGTo", device="gpu"),
        step("OnTheFlyInstanceGraph", adjacency_mode="radius"),
    ],
)
def test_a_step_that_spt_cannot_build_is_refused(bad):
    with pytest.raises(AuditError, match=bad["transform"]):
        run_one(cloud("sliver"), FEATURES, bad)
