"""`partition` in a project that has a lock."""

from tests.cli.test_partition import scrub
from tests.lock.rig import DATA


def test_tuning_leads_through_init_to_a_partition_that_passes(init, run):
    for name in ("town_a", "town_b", "v", "t"):
        scrub(DATA / "raw" / f"{name}.laz", 800, 100)
    init()
    assert run("partition").json["result"] == "FAIL"
    tuning = run("partition", "--tune").json["tuning"]
    assert tuning["next_command"][:2] == ["lidaraudit", "init"]
    assert run(*tuning["next_command"][1:]).status == 0
    after = run("partition").json
    assert (after["result"], after["partition"]["totals"]) == ("PASS", tuning["proposed"])
    assert after["partition"]["class_names"][:2] == ["Ground", "Trees"]
