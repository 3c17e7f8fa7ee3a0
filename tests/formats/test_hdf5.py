from pathlib import Path

import h5py
import numpy as np
import pytest

from lidaraudit.errors import UnreadableError
from lidaraudit.formats.cloud import Ragged
from lidaraudit.formats.hdf5 import read_cloud, write_cloud
from tests.checks.making import cloud, config, edited, fired, rewrite, scan
from tests.paths import SYNTHETIC

LAYOUTS = ["spt2.0", "spt2.1", "spt3"]


def arrays(cloud):
    return {
        (number, key): [a.tolist() for a in ((value.pointers, *value.values) if isinstance(value, Ragged) else [value])]
        for number, level in cloud.levels.items()
        for key, value in level.items()
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_written_cloud_reads_back_the_same(layout):
    original = read_cloud(SYNTHETIC / layout / "sliver_panoptic.h5")
    write_cloud(original, Path("a.h5"))
    copy = read_cloud(Path("a.h5"))
    assert (copy.layout, copy.counts, arrays(copy)) == (original.layout, original.counts, arrays(original))
    assert f"spt{copy.layout.value}" == layout


def test_a_compressed_cloud_reads_the_same():
    with edited("a.h5") as file:
        pos = file.pop("level_0/pos")[()]
        file.create_dataset("level_0/pos", data=pos, compression="gzip", shuffle=True)
    assert np.array_equal(read_cloud(Path("a.h5")).pos(0), pos)


@pytest.mark.parametrize("options", [{}, {"chunks": (1000, 3)}, {"compression": "gzip"}])
def test_a_shape_that_the_file_cannot_hold_is_refused(options):
    with edited("a.h5") as file:
        file.create_dataset("level_1/huge", (10**11, 3), "f4", **options)
    with pytest.raises(UnreadableError, match="level_1/huge claims 1,200,000,000,000 bytes"):
        read_cloud(Path("a.h5"))


def test_files_that_are_not_whole_clouds():
    cut = cloud("data/cut.h5")
    cut.write_bytes(cut.read_bytes()[:-100])
    Path("data/text.h5").write_text("text")
    h5py.File("data/blank.h5", "w").close()
    for name, key in ("gap", "level_1"), ("no_pos", "level_3/pos"), ("no_values", "level_1/_csr_/y/values"):
        with edited(f"data/{name}.h5") as file:
            del file[key]
    with edited("data/loop.h5") as file:
        file["level_1/mine"] = h5py.SoftLink("/level_1/mine")
    with edited("data/words.h5") as file:
        file["level_1/mine"] = "words"
    assert fired(scan()) == {path.stem: "unreadable-file" for path in Path("data").iterdir()}


def test_a_cloud_of_one_level_is_said_to_have_nothing_to_replay():
    with h5py.File("a.h5", "w") as file:
        file["pos"] = np.random.default_rng(0).random((50, 3), np.float32)
    result = scan("a.h5")
    assert not result.findings and any("EZ-SP" in note for note in result.not_checked)


@pytest.mark.real_workers
def test_byte_mutants_give_findings_or_are_read_whole():
    rng = np.random.default_rng(0)
    Path("data").mkdir()
    for layout in LAYOUTS:
        content = (SYNTHETIC / layout / "sliver.h5").read_bytes()
        marks = [at for at in range(0, len(content), 8) if content[at : at + 4] in (b"TREE", b"SNOD", b"HEAP")]
        for number in range(60):
            mutant = bytearray(content)
            for at in rng.choice(marks, 3) + rng.integers(-300, 300, 3):
                mutant[at % len(mutant)] = rng.integers(256)
            Path("data", f"{layout}-{number}.h5").write_bytes(mutant)
    result = scan(workers=2, ignore=["collate-mismatch"], config=config())
    flagged = fired(result)
    assert len(result.files) == 180 and 30 < len(flagged) < 170
    assert {file.points for file in result.files if file.path.stem not in flagged} == {3941}
    assert not [finding for finding in result.findings if "could not be checked" in finding.message]


def test_any_array_that_loses_its_shape_is_an_error():
    with h5py.File(SYNTHETIC / "spt3" / "sliver.h5") as file:
        keys = []
        file.visititems(lambda key, item: keys.append(key) if isinstance(item, h5py.Dataset) else None)
    keys = [key for key in keys if not key.endswith(("_not_indexable_", "is_index_value"))]
    changes = [lambda a: a[:-1], lambda a: a[..., None], lambda a: a.flat[0], lambda a: a[:0]]
    for number, key in enumerate(keys):
        for turn in range(2):
            with edited(f"data/{key.replace('/', '-')}-{turn}.h5", "spt3/sliver") as file:
                rewrite(file, key, changes[(number + 2 * turn) % 4])
    result = scan(workers=2)
    assert {finding.path for finding in result.findings if finding.severity == "error"} == set(Path("data").iterdir())
    assert not [finding for finding in result.findings if "could not be checked" in finding.message]
