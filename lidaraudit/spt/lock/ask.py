"""Asks the user's own SPT what it would train on, and makes a lock from the answers."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from lidaraudit.errors import AuditError, UnreadableError, UserCodeError
from lidaraudit.formats.samples import cut_samples, open_sample
from lidaraudit.parallel.executor import Executor
from lidaraudit.results.lock import Lock
from lidaraudit.spt.dataset.layout import TILE_SUFFIXES
from lidaraudit.spt.lock.changes import sources_of, split_settings
from lidaraudit.spt.lock.file import from_home, portable
from lidaraudit.spt.lock.labels import ReaderAnswers, ReaderTrials
from lidaraudit.spt.process import START_SECONDS, LiveDataset

_TILES_TRIED = 3  # for one that gives a sample


def ask_spt(live: LiveDataset, home: Path, *, try_reader: bool) -> tuple[Lock, Path | None]:
    """A lock for the folder `home`. With `try_reader`, it has the label map too.

    The second result is a tile on whose small copies the reader failed, if there is one.
    """
    said = live.process.ask("listing the dataset's clouds", "dataset.describe", seconds=START_SECONDS)
    lock, data = _lock_of(said, live, home), Path(said["data_folder"])
    inputs, doubted = _inputs(live), None
    with tempfile.TemporaryDirectory(prefix="lidaraudit-") as scratch:
        if try_reader:
            answers, tile = _try_reader(live, lock, data, Path(scratch))
            lock = replace(lock, label_map=answers.label_map, reader=answers.trial)
            doubted = tile if answers.failed else None
            inputs = inputs if answers.failed else _inputs(live)  # The reader may have loaded a map from a file.
    paths = [path for path in inputs["paths"] if not path.startswith(scratch)]
    settings, others = split_settings(
        live.config, set(inputs["names"]), with_batch_size=lock.behaviour.depends_on_batch_size
    )
    sources = sources_of(paths, inputs["variables"], live.spt.checkout, data)
    return replace(lock, settings=settings, other_settings=others, sources=sources), doubted


def _lock_of(said: dict[str, Any], live: LiveDataset, home: Path) -> Lock:
    data = said["data_folder"]

    def below(path: str) -> str:
        return path.removeprefix(data + os.sep)

    def listed(entry: dict[str, Any]) -> dict[str, Any]:
        cloud = below(entry["cloud"])
        name = cloud.partition(f"/{said['hash']}/")[2] or Path(cloud).name
        return {"id": name.removesuffix(".h5"), "raw": entry["raw"] and below(entry["raw"]), "cloud": cloud}

    read = {entry["raw"] for entries in said["splits"].values() for entry in entries}
    fields = {
        "checkout": portable(live.spt.checkout, home),
        "python": from_home(Path(live.spt.python)),
        "data_folder": portable(Path(data), home),
        "splits": {split: list(map(listed, entries)) for split, entries in said["splits"].items()},
        "other_raw_files": [below(path) for path in dict.fromkeys(said["other_raw_files"]) if path not in read],
    }
    try:
        return msgspec.convert({**said, **fields, "settings": {}, "other_settings": (), "sources": {}}, Lock)
    except msgspec.ValidationError as error:
        raise AuditError(
            f"The dataset class in {live.spt.checkout} gave a value that SPT's does not: {error}."
        ) from None


def _inputs(live: LiveDataset) -> dict[str, Any]:
    return live.process.ask("listing its source files", "dataset.inputs", seconds=START_SECONDS)


def _try_reader(live: LiveDataset, lock: Lock, data: Path, scratch: Path) -> tuple[ReaderAnswers, Path | None]:
    """Try the reader on copies of the first tile that we can copy."""
    raws = ((split, cloud.raw) for split, clouds in lock.splits.items() for cloud in clouds if cloud.raw)
    tiles = ((split, raw) for split, raw in dict.fromkeys(raws) if raw.lower().endswith(TILE_SUFFIXES))
    for split, raw in islice((each for each in tiles if (data / each[1]).is_file()), _TILES_TRIED):
        [(_, samples)] = Executor(1).map_files(partial(cut_samples, scratch), [data / raw], Path)
        if not isinstance(samples, UnreadableError):
            trials = ReaderTrials(live, split, Path(raw.lstrip(os.sep)), lock.num_classes, scratch)
            try:
                return trials.run(list(map(open_sample, samples))), data / raw
            except UserCodeError:
                return ReaderAnswers(failed=True), data / raw
    return ReaderAnswers(), None
