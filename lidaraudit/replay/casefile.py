"""Reads and writes a case folder's `case.json` and clouds. Every later release must still open what this writes."""

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from lidaraudit import __version__
from lidaraudit.errors import AuditError
from lidaraudit.formats.source import CloudSource, PartitionedCloud, StoredCloud
from lidaraudit.results.replay import Case, Centre, Failure, StepCounts
from lidaraudit.spt.dataset.layout import CASE_FILE, MAX_CASE_BYTES
from lidaraudit.storage import draft_beside, regular_size

FORMAT = 1
CONFIG_FILE = "config.yaml"


@dataclass(frozen=True)
class CaseContent:
    """What one batch runner adds to a case folder."""

    source: str
    """The runner, as `case.json` names it: "replay" or "spt"."""
    keys: Mapping[str, Any]
    write_files: Callable[[Path], None] = lambda folder: None


@dataclass(frozen=True)
class SavedCase:
    """A case as it was read from its folder."""

    case: Case
    source: str
    """What found it: "replay", "spt" or "guard"."""
    files: tuple[Path, ...]
    """The clouds inside the folder, in batch order."""
    checksums: tuple[str, ...]
    data: Mapping[str, Any]
    """The whole of `case.json`, for the keys that only one source writes."""

    def sources(self) -> list[CloudSource]:
        """The clouds inside the folder, as what they were when it was saved."""
        slots, instances = self.data.get("partitioned", []), self.data.get("instances") is True
        if not isinstance(slots, list):
            raise AuditError(f"The {CASE_FILE} of {self.case.folder} is damaged: partitioned is not a list.")
        return [
            PartitionedCloud(file, file, instances) if slot in slots else StoredCloud(file)
            for slot, file in enumerate(self.files)
        ]

    def changes(self) -> list[str]:
        """A sentence for each cloud that differs from the one that was saved."""
        pairs = zip(self.files, self.checksums, strict=True)
        changed = [path for path, saved in pairs if checksum(StoredCloud(path)) != saved]
        return [f"{path} is not the cloud that the case was saved with." for path in changed]


def checksum(source: CloudSource) -> str:
    digest = hashlib.sha256()
    try:
        with source.open() as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    except OSError as error:
        raise AuditError(f"Cannot read {source.path}: {error.strerror}.") from error
    return digest.hexdigest()


def describe(case: Case, source: str, checksums: Sequence[str]) -> dict[str, Any]:
    """The keys of `case.json` that every source writes."""
    clouds = [
        {"file": f"clouds/{slot}-{_file_name(path)[-100:]}", "path": str(path), "sha256": digest}
        for slot, (path, digest) in enumerate(zip(case.clouds, checksums, strict=True))
    ]
    return {
        "format": FORMAT,
        "source": source,
        **{name: getattr(case, name) for name in ("split", "seed", "epoch", "batch")},
        **asdict(case.failure),
        "clouds": clouds,
        "blamed": case.clouds.index(case.blamed),
        "centres": [asdict(centre) for centre in case.centres],
        "radius": case.radius,
        "steps": [asdict(step) for step in case.steps],
    }


def partition_keys(sources: Sequence[CloudSource]) -> dict[str, Any]:
    """The keys of `case.json` that say which clouds were made from raw tiles. Empty when none was."""
    made = {slot: each for slot, each in enumerate(sources) if isinstance(each, PartitionedCloud)}
    return {"partitioned": list(made), "instances": any(each.has_instances for each in made.values())} if made else {}


def _file_name(cloud: Path) -> str:
    """A cloud from a raw tile has that tile's name, but is saved as HDF5."""
    return cloud.name if cloud.suffix.lower() == ".h5" else f"{cloud.name}.h5"


class CaseFolders:
    """Adds cases to a folder that may hold earlier ones, or be shared with another run."""

    def __init__(self, out: Path, config_text: str, versions: Mapping[str, str], command: Sequence[str]) -> None:
        """The versions and the command go into each `case.json`, and do not make a case different."""
        self._out, self._config_text = out, config_text
        self._context = {"versions": {"lidaraudit": __version__, **versions}, "command": command}
        self._copies: dict[str, Path] = {}
        self._checksums: dict[Path, str] = {}

    def save(self, case: Case, sources: Sequence[CloudSource], content: CaseContent) -> Case:
        """The case with its folder. A case that is already there is not written twice."""
        self._checksums |= {each.path: checksum(each) for each in sources if each.path not in self._checksums}
        data = describe(case, content.source, [self._checksums[path] for path in case.clouds]) | dict(content.keys)
        if earlier := self._twin(json.loads(json.dumps(data))):
            return replace(case, folder=earlier)
        with draft_beside(self._out / "case") as draft:
            (draft / "clouds").mkdir(parents=True)
            for source, cloud in zip(sources, data["clouds"], strict=True):
                self._store(source, cloud["sha256"], draft / cloud["file"])
            (draft / CONFIG_FILE).write_text(self._config_text, encoding="utf-8")
            content.write_files(draft)
            lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in {**self._context, **data}.items())
            (draft / CASE_FILE).write_text("{\n" + ",\n".join(lines) + "\n}\n")
            folder = self._name(draft)
        self._copies |= {cloud["sha256"]: folder / cloud["file"] for cloud in data["clouds"]}
        return replace(case, folder=folder)

    def _twin(self, data: dict[str, Any]) -> Path | None:
        # `Path.glob` raises on a folder that cannot be entered, which is for the write to report.
        for name in sorted(glob.glob("case-*", root_dir=self._out)):  # noqa: PTH207
            folder = self._out / name
            try:
                saved = open_case(folder)
                same = all(saved.data.get(key) == value for key, value in data.items())
                if same and (folder / CONFIG_FILE).read_bytes() == self._config_text.encode() and not saved.changes():
                    self._copies |= dict(zip(saved.checksums, saved.files, strict=True))
                    return folder
            except (AuditError, OSError):
                continue
        return None

    def _store(self, source: CloudSource, digest: str, target: Path) -> None:
        # Links go to our own copies alone: one to the user's file would change with it.
        try:
            os.link(self._copies[digest], target)
        except (KeyError, OSError):
            with source.open() as old, target.open("wb") as new:
                shutil.copyfileobj(old, new)
            self._copies[digest] = target

    def _name(self, draft: Path) -> Path:
        for number in count(1):
            folder = self._out / f"case-{number:03}"
            try:
                if not os.path.lexists(folder):
                    return draft.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another run took the name first
                    raise
        raise AssertionError


def open_case(path: Path) -> SavedCase:
    """`path` is a case folder or its `case.json`."""
    folder = path.parent if path.name == CASE_FILE else path
    file = folder / CASE_FILE
    try:
        if regular_size(file) > MAX_CASE_BYTES:
            raise AuditError(f"{file} is larger than the limit of {MAX_CASE_BYTES >> 20} MiB.")
        data = json.loads(file.read_bytes())
        if data["format"] != FORMAT:
            raise AuditError(f"{file} has format {data['format']!r}; this lidaraudit reads {FORMAT}. Upgrade it.")
        return _parse(folder, data)
    except (FileNotFoundError, NotADirectoryError):
        raise AuditError(f"{folder} is not a case folder: it has no {CASE_FILE}.") from None
    except OSError as error:
        raise AuditError(f"Cannot read {file}: {error.strerror}.") from error
    except KeyError as error:
        raise AuditError(f"{file} is damaged: it has no {error}.") from error
    except (ValueError, TypeError, IndexError, OverflowError, RecursionError) as error:
        raise AuditError(f"{file} is damaged: {error}.") from error


def _parse(folder: Path, data: dict[str, Any]) -> SavedCase:
    clouds = tuple(Path(cloud["path"]) for cloud in data["clouds"])
    words = {name: _typed(data, name, str) for name in ("step", "exception", "raised_in", "key")}
    if data["outcome"] not in ("edgeless", "broken") or data["split"] not in ("train", "val", "test"):
        raise ValueError("its outcome or its split is unknown")
    if not all(0 <= _typed(data, name, int) < 2**62 for name in ("epoch", "batch")):
        raise ValueError("its epoch or its batch is out of range")
    case = Case(
        folder,
        data["split"],
        _typed(data, "seed", int),
        data["epoch"],
        data["batch"],
        Failure(data["outcome"], _typed(data, "level", int | None), **words),
        clouds,
        clouds[data["blamed"]],
        tuple(_centre(centre, len(clouds)) for centre in data["centres"]),
        _typed(data, "radius", int | float | None),
        tuple(_step(step) for step in data["steps"]),
    )
    files = tuple(folder / _inside(cloud["file"]) for cloud in data["clouds"])
    return SavedCase(case, _typed(data, "source", str), files, tuple(c["sha256"] for c in data["clouds"]), data)


def _typed(data: dict[str, Any], name: str, kind: Any) -> Any:
    if not isinstance(data[name], kind):
        raise TypeError(f"{name} is of the wrong type")
    return data[name]


def _centre(centre: dict[str, Any], clouds: int) -> Centre:
    x, y, z = map(float, centre["world"])
    return Centre(range(clouds)[centre["cloud"]], (x, y, z))


def _step(step: dict[str, Any]) -> StepCounts:
    edges = tuple(None if edges is None else int(edges) for edges in step["edges"])
    return StepCounts(str(step["step"]), tuple(map(int, step["nodes"])), edges)


def _inside(name: str) -> PurePosixPath:
    file = PurePosixPath(name)
    if len(file.parts) != 2 or file.parts[0] != "clouds" or file.name == ".." or "\0" in name:
        raise ValueError(f"the cloud {name!r} is not in its clouds folder")
    return file
