"""A cloud that has no file goes through a whole replay."""

from dataclasses import dataclass
from pathlib import Path

from lidaraudit import api
from lidaraudit.formats.source import StoredCloud
from lidaraudit.replay.inputs import open_run
from lidaraudit.replay.model_runner import ModelRunner
from lidaraudit.replay.prepare import prepare_run
from lidaraudit.replay.run import replay_run
from lidaraudit.report.casemap import draw_map
from lidaraudit.settings.options import Settings
from lidaraudit.spt.config.load import load_config
from lidaraudit.spt.dataset.files import DataFile, Dataset
from tests.replay.support import clouds, stock_chain, write_config

(SLIVER,) = clouds("spt2.0", "sliver")


@dataclass(frozen=True)
class MadeCloud:
    path: Path
    file: Path = SLIVER

    def read(self, wanted):
        return StoredCloud(SLIVER).read(wanted)

    def stamp(self):
        return (1, 1)

    def open(self):
        return StoredCloud(SLIVER).open()


class MadeFile(DataFile):
    @property
    def source(self):
        return MadeCloud(self.path)


def test_a_replay_and_its_case_need_only_the_source():
    config = load_config(write_config(stock_chain(r=9, k=1)))

    def replayed(file, **settings):
        with open_run(
            Dataset(clouds=(file,), listed=True), config, Settings(epochs=50, max_cases=1, **settings)
        ) as run:
            return replay_run(run, ModelRunner(prepare_run(run), draw_map))

    stored, made = (
        replayed(DataFile(SLIVER, "train", "a")),
        replayed(MadeFile(Path("nowhere.h5"), "train", "a"), out="out"),
    )
    assert made.train == stored.train and made.train.failures and made.full_batches
    assert (made.findings, made.not_checked) == ((), stored.not_checked)
    (case,) = made.cases
    assert api.reproduce(case.folder).reproduction.failure == case.failure
