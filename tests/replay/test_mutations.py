"""Whatever is done to a cloud or a case, the answer is a verdict or a clear error."""

import json
import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from lidaraudit import api
from lidaraudit.errors import AuditError, UnreadableError
from lidaraudit.formats.hdf5 import read_cloud
from tests.paths import SAMPLE, SYNTHETIC
from tests.replay.support import clouds

CONFIG = SAMPLE / "config.yaml"
CHANGES = [
    lambda array: None,
    lambda array: array[:0],
    lambda array: array[1:],
    lambda array: array[::-1],
    lambda array: array.T,
    lambda array: array[..., None],
    lambda array: array.ravel(),
    lambda array: array.ravel()[0],
    lambda array: array * 0,
    lambda array: array > 0,
    lambda array: -array.astype(np.int64),
    lambda array: array.astype(np.int64) + 2**40,
    lambda array: array.astype(np.uint64),
    lambda array: array.astype(np.uint16),
    lambda array: array.astype(">f8"),
    lambda array: array.astype(np.float64) * 1e30,
    lambda array: array * np.nan,
    lambda array: array.astype("S4"),
]


def arrays_of(file):
    names = []
    file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    return [name for name in names if file[name].size and file[name].dtype.kind in "iuf"]


def change_an_array(path, rng):
    with h5py.File(path, "r+") as file:
        name = rng.choice(arrays_of(file))
        changed = rng.choice(CHANGES)(file[name][()])
        del file[name]
        if changed is not None:
            file[name] = changed


def change_bytes(path, rng):
    """In the header of an array, since most of a file is values."""
    with h5py.File(path) as file:
        start = h5py.h5o.get_info(file[rng.choice(arrays_of(file))].id).addr
    content = bytearray(path.read_bytes())
    for _ in range(2):
        content[start + rng.randrange(140)] = rng.choice([0, 1, 255, rng.randrange(256)])
    path.write_bytes(content)


def is_unreadable(path):
    try:
        read_cloud(path)
    except UnreadableError:
        return True
    return False


@pytest.mark.parametrize("mutate", [change_an_array, change_bytes])
@pytest.mark.parametrize(
    ("layout", "batch_size", "full"), [("spt2.0", 1, False), ("spt2.1", 2, True), ("spt3", 1, True)]
)
def test_mutated_clouds_are_findings_or_are_replayed(mutate, layout, batch_size, full):
    rng, paths = random.Random(layout), [Path(f"{number}.h5") for number in range(24)]
    for path in paths:
        shutil.copyfile(clouds(layout, "lake")[0], path)
        mutate(path, rng)
    overrides = [f"datamodule.dataloader.batch_size={batch_size}"]
    audit = api.replay(paths, config=CONFIG, overrides=overrides, epochs=1, full=full, out="out", max_cases=2)
    assert not audit.error and api.render(audit).startswith("FAIL")
    named = {finding.path.name for finding in audit.findings}
    unreadable = {path.name for path in paths if is_unreadable(path)}
    assert unreadable and unreadable <= named


@pytest.mark.parametrize("offset", [[1.0, 2.0], [np.nan, 0.0, 0.0]])
def test_a_cloud_with_no_usable_offset_is_replayed_where_it_lies(offset):
    shutil.copyfile(clouds("spt2.0", "town_a")[0], "a.h5")
    with h5py.File("a.h5", "r+") as file:
        del file["partition_0/pos_offset"]
        file["partition_0/pos_offset"] = offset
    assert read_cloud(Path("a.h5")).offset.tolist() == [0, 0, 0]
    assert api.replay(["a.h5", *clouds("spt2.0", "town_b")], config=CONFIG, epochs=1).replay.train.batches == 1


def places(value):
    """Each container with each of its keys, at any depth."""
    for key in value if isinstance(value, dict) else range(min(len(value), 2)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_a_mutated_case_fails_again_or_is_refused():
    shutil.copytree(SYNTHETIC.parent / "case-format-1", "case")
    Path("case/clouds").mkdir()
    shutil.copy(clouds("spt2.0", "lake")[0], "case/clouds/0-lake.h5")
    file, rng = Path("case/case.json"), random.Random(0)
    text, wrong = file.read_text(), [None, True, -1, 99, 10**30, 1e400, float("nan"), "", "\0\udc80", [], [[]], {}]
    for _ in range(25):
        data = json.loads(text)
        holder, key = rng.choice(list(places(data)))
        holder[key] = rng.choice(wrong)
        file.write_text(json.dumps(data))
        try:
            audit = api.reproduce("case")
        except AuditError as error:
            assert "case" in str(error)
        else:
            assert not audit.passed or key in ("seed", "epoch", "batch")
            assert json.loads(api.render(audit, "json"))["status"] == audit.status
            api.write_html(audit, "case.html")
