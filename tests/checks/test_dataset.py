import os
import time
from pathlib import Path

import numpy as np

from lidaraudit.checks import dataset
from lidaraudit.checks.context import CheckContext, Scanned, ScannedDataset
from lidaraudit.checks.facts import Cover, TileFacts
from lidaraudit.formats.tiles import Crs
from lidaraudit.settings.options import Settings
from lidaraudit.spt.dataset.files import Dataset
from tests.checks.making import ORIGIN, about, cloud, config, fired, ground, scan, step, tile


def test_stale_cloud():
    for name in "fresh", "edited", "unmade", "elsewhere":
        tile(f"data/raw/train/{name}.las")
    for name in "train/h/fresh", "train/h/edited", "train/h/orphan", "val/h/elsewhere":
        cloud(f"data/processed/{name}.h5")
    os.utime("data/raw/train/edited.las", (time.time() + 60,) * 2)
    result = scan(select=["stale-cloud"])
    assert sorted(finding.path.name for finding in result.findings) == ["edited.h5", "orphan.h5", "unmade.las"]


def test_a_tile_with_only_some_of_its_clouds_is_stale():
    for name, pieces in ("whole", (1, 2)), ("half", (1,)):
        tile(f"data/raw/train/{name}.las")
        for piece in pieces:
            cloud(f"data/processed/train/h/{name}__TILE_{piece}_OF_2.h5")
    assert "half__TILE_2_OF_2" in about(result := scan(config=config(pc_tiling=1)), "half").message
    assert len(result.findings) == 1


def test_split_overlap_of_tiles():
    square = ground(200, 200, corner=(1000, 0))
    ell = (square[:, 0] < 1080) | (square[:, 1] < 80)
    tile("data/raw/train/a.las")
    tile("data/raw/train/twin.las")
    tile("data/raw/train/ell.las", square[ell])
    tile("data/raw/train/region.las", ground(600, 600, 0.5, corner=(2000, 0)))
    tile("data/raw/val/copy.laz", ground()[::-1] + 7, origin=ORIGIN - 7, point_format=1)
    tile("data/raw/val/shifted.las", ground(corner=(50, 0), seed=1))
    tile("data/raw/val/beside.las", ground(corner=(-98, 0)))
    tile("data/raw/val/nook.las", ground(corner=(1100, 100)))
    tile("data/raw/test/plot.las", ground(20, 20, corner=(2300, 300)))
    tile("data/raw/test/other_zone.las", ground(seed=2), crs=32632)
    result = scan(ignore=["mixed-crs"])
    assert fired(result) == {"copy": "split-overlap", "shifted": "split-overlap?", "plot": "split-overlap?"}
    assert "share 50%" in about(result, "shifted").message


def test_split_overlap_of_clouds_spares_linked_folders():
    cloud("data/processed/train/h/a.h5")
    cloud("data/processed/test/h/copy.h5")
    cloud("data/processed/test/h/b.h5", "spt3/town_b")
    Path("data/processed/val").mkdir()
    Path("data/processed/val/h").symlink_to("../train/h")
    result = scan()
    assert fired(result) == {"copy": "split-overlap"}
    assert {split.split: split.files for split in result.splits} == {"train": 1, "val": 1, "test": 2}


def test_overlap_compares_only_neighbours(monkeypatch):
    def facts(x, y):
        return TileFacts(9, Crs(), "", (), frozenset(), cover=Cover((x, y, x + 100, y + 100)), fingerprint=(x, y))

    places = [("train" if n % 3 else "val", n % 2 * 100, n // 2 * 100) for n in range(14_000)] + [("test", 30, 5000)]
    tiles = [Scanned(Path(f"{n}.las"), split, str(n), facts(x, y)) for n, (split, x, y) in enumerate(places)]
    compared, share = [], dataset._share
    monkeypatch.setattr(dataset, "_share", lambda *arguments: compared.append(1) or share(*arguments))
    found = dataset.split_overlap(ScannedDataset(Dataset(), tiles), CheckContext(None, Settings()))
    assert [problem.path.name for problem in found] == ["14000.las"]
    assert len(compared) < 10 * len(tiles)


def test_mixed_crs():
    tile("data/wkt.las")
    tile("data/keys.las", point_format=1)
    tile("data/with_heights.las", crs="EPSG:32631+5773")
    tile("data/none.las", crs=None)
    tile("data/zone.las", crs=32632)
    result = scan()
    assert fired(result) == {"zone": "mixed-crs?"}
    assert about(result, "zone").message == "The CRS is EPSG:32632 here, but EPSG:32631 in 3 other tiles."


def test_class_balance():
    tile("data/raw/train/a.las", classification=np.repeat([0, 1, 2, 3], [19_995, 3, 1, 1]))
    tile("data/raw/val/b.las", ground(corner=(200, 0)), classification=np.repeat([0, 4, 5], [19_980, 10, 10]))
    labels = {"ID2TRAINID": [0, 1, 2, 7, 4, 7]}
    assert [(f.path.stem, f.place) for f in scan(config=config(**labels)).findings] == [
        ("a", "class 2"),
        ("b", "class 4"),
    ]
    assert [f.place for f in scan(config=config(**labels, trainval=True)).findings] == ["class 1", "class 2"]


def test_class_balance_of_clouds():
    cloud("data/processed/train/h/a.h5")
    cloud("data/processed/val/h/b.h5", "spt3/town_b")
    assert not scan(select=["class-balance"]).findings
    cloud("data/processed/val/h/birds.h5", "spt3/birds")
    assert about(scan(select=["class-balance"]), "birds").place == "class 6"


def test_unknown_transform():
    cloud("data/a.h5", "spt2.0/town_a")
    then = [step("NAGJiterKey"), step("NodeSize"), step("SampleRadiusSubgraphs", cylindrical=True)]
    settings = config(then=then, fit={"treshold": 5})
    found = {f.place: (f.severity, f.message) for f in scan(config=settings).findings}
    assert {place: severity for place, (severity, _) in found.items()} == {
        "on_device_train_transform, NAGJiterKey": "error",
        "on_device_train_transform, SampleRadiusSubgraphs": "error",
        "pre_transform, GroundElevation": "warning",
    }
    assert "Did you mean NAGJitterKey?" in found["on_device_train_transform, NAGJiterKey"][1]
    assert not scan(config=settings, harmless=["NAGJiterKey", "cylindrical", "treshold"]).findings
