"""Narrow the clouds on disk to those that training uses: by the config's tiling, and by the user's own list."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.results.findings import Finding
from lidaraudit.spt.config.training import Tiling, TrainingConfig
from lidaraudit.spt.dataset.files import DataFile, Dataset, split_id, subtile_ids

MAX_LIST_BYTES = 50_000_000
MAX_LISTED = 1_000_000
UNUSED_MARK = "!"


def keep_tiling(dataset: Dataset, config: TrainingConfig, exempt: Collection[Path]) -> Dataset:
    """Tiling is not hashed, so a folder keeps the clouds of every tiling that was ever tried."""
    tilings = {cloud.id: split_id(cloud.id)[1] for cloud in dataset.clouds if cloud.path not in exempt}
    counts = Counter(tilings.values())
    if config.tiling is None and len(counts) == 1:  # A dataset class can fix its tiling in Python.
        return dataset
    wanted = config.tiling or Tiling()
    others = ", ".join(f"{count:,} with {tiling}" for tiling, count in counts.items() if tiling != wanted)
    if not others:
        return dataset
    clouds = tuple(cloud for cloud in dataset.clouds if cloud.path in exempt or tilings[cloud.id] == wanted)
    note = f"The config has {wanted}, so SPT does not train on these clouds, which were left out: {others}."
    return replace(dataset, clouds=clouds).noting(note)


def apply_list(dataset: Dataset, on_disk: Sequence[DataFile], path: Path, config: TrainingConfig | None) -> Dataset:
    """Make the listed clouds, in the list's order, the training clouds. They may lie under any split."""
    by_id: dict[str, DataFile] = {}
    for cloud in on_disk:
        by_id.setdefault(cloud.id, cloud)
    in_use = {split_id(cloud.id)[1] for cloud in dataset.clouds}
    tiling = (config and config.tiling) or (in_use.pop() if len(in_use) == 1 else Tiling())
    kept = {cloud.id for cloud in dataset.clouds}

    ids: dict[str, None] = {}
    names = _read_list(path)
    unused = frozenset(name[1:].strip() for name in names if name.startswith(UNUSED_MARK))
    for name in (name for name in names if not name.startswith(UNUSED_MARK)):
        # SPT's own lists name raw tiles, each of which stands for all its pieces.
        ids |= dict.fromkeys([name] if name in kept or split_id(name)[0] != name else subtile_ids(name, tiling))
        if len(ids) > MAX_LISTED:
            raise AuditError(f"{path} stands for more than {MAX_LISTED:,} clouds.")
    training = [replace(by_id[name], split="train") for name in ids if name in by_id]
    if not training:
        example = f" An id is the path below the hash folder, such as {on_disk[0].id}." if on_disk else ""
        raise AuditError(f"None of the clouds that {path} lists was found.{example}")

    missing = tuple(
        Finding("unreadable-file", "error", path, f"The list names {name}, but there is no {name}.h5.")
        for name in ids
        if name not in by_id
    )
    others = (cloud for cloud in dataset.clouds if cloud.split != "train" and split_id(cloud.id)[0] not in unused)
    clouds = (*training, *others)
    narrowed = replace(dataset, clouds=clouds, findings=dataset.findings + missing, listed=True, unused=unused)
    unlisted = sum(cloud.split == "train" and cloud.id not in ids for cloud in dataset.clouds)
    return narrowed.noting(f"Clouds that {path} does not list were left out: {unlisted:,}.") if unlisted else narrowed


def _read_list(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LIST_BYTES + 1)
    except OSError as error:
        raise AuditError(f"Cannot read the cloud list {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise AuditError(f"The cloud list {path} is not text in UTF-8.") from error
    if len(text) > MAX_LIST_BYTES:
        raise AuditError(f"The cloud list {path} is larger than {MAX_LIST_BYTES:,} bytes.")
    lines = (line.strip().replace("\\", "/").removeprefix("./") for line in text.split("\n"))
    names = [re.sub(r"(?i)\.(h5|la[sz])$", "", line) for line in lines if line and not line.startswith("#")]
    if not names:
        raise AuditError(f"The cloud list {path} is empty. It should hold one id on each line.")
    return list(dict.fromkeys(names))
