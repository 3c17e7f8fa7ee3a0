"""The file of findings that a team has accepted."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from lidaraudit.errors import AuditError
from lidaraudit.results.audit import BaselineKey
from lidaraudit.storage import write_whole

VERSION = 1
MAX_FILE_BYTES = 256_000_000

_MARK = "lidaraudit_baseline"
_KEY_FIELDS = tuple(field.name for field in fields(BaselineKey))


@dataclass(frozen=True, order=True)
class Accepted:
    key: BaselineKey
    note: str
    """The message when it was accepted, for whoever reviews the file. It is never compared."""


def read_baseline(file: Path) -> list[Accepted]:
    try:
        if file.stat().st_size > MAX_FILE_BYTES or not file.is_file():
            raise AuditError(f"{file} is not a baseline: that is a JSON file of at most {MAX_FILE_BYTES:,} bytes.")
        document = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise AuditError(f"The baseline {file} does not exist. Write it with --update-baseline.") from None
    except OSError as error:
        raise AuditError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise AuditError(f"The baseline {file} is not valid JSON: {error}.") from None
    if not isinstance(document, dict) or _MARK not in document or not isinstance(document.get("findings"), list):
        raise AuditError(f"{file} is not a lidaraudit baseline.")
    if document[_MARK] != VERSION:
        raise AuditError(f"The baseline {file} has format {document[_MARK]!r}; this lidaraudit reads format {VERSION}.")
    accepted = []
    for number, entry in enumerate(document["findings"], 1):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(name), str) for name in _KEY_FIELDS):
            raise AuditError(f"Finding {number} of the baseline {file} must have text for {', '.join(_KEY_FIELDS)}.")
        accepted.append(Accepted(BaselineKey(*(entry[name] for name in _KEY_FIELDS)), str(entry.get("note", ""))))
    return accepted


def write_baseline(file: Path, accepted: Iterable[Accepted]) -> None:
    """Sorted, so that a diff shows only what changed."""
    document = {_MARK: VERSION, "findings": [{**asdict(each.key), "note": each.note} for each in sorted(accepted)]}
    write_whole(file, f"{json.dumps(document, indent=2)}\n".encode(), signature=_MARK.encode())
