"""Reaches the user's own SPT: runs `driver.py` in their interpreter, and writes the guard into their checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from lidaraudit.errors import AuditError
from lidaraudit.settings.values import PathLike
from lidaraudit.storage import write_whole

_LOG_TAIL = 20_000  # bytes
GUARD_MODULE = "lidaraudit_guard"


@dataclass(frozen=True)
class SptCheckout:
    """The user's SPT and its interpreter. Made only from flags or keywords, so that no file can name code to run."""

    checkout: Path
    python: str

    @staticmethod
    def given(checkout: PathLike | None, python: PathLike | None) -> "SptCheckout | None":
        if checkout is None:
            if python is not None:
                raise AuditError("--python is the interpreter for --spt. Give SPT's checkout with --spt.")
            return None
        folder = Path(checkout).expanduser()
        if not os.fspath(checkout) or not folder.is_dir():
            raise AuditError(f"--spt is {os.fspath(checkout)!r}, which is not a folder. Give your checkout of SPT.")
        found = sys.executable if python is None else shutil.which(os.path.expanduser(python))  # noqa: PTH111
        if found is None:
            raise AuditError(f"--python is {python}, which is not a program. Give the interpreter that you train with.")
        # Not resolved: a virtual environment's interpreter is a link, and is known by its own place.
        return SptCheckout(folder.absolute(), str(Path(found).absolute()))


class DriverProcess:
    """A running `driver.py`, which answers each JSON request with one reply."""

    def __init__(self, spt: SptCheckout, child: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
        assert child.stdin and child.stdout
        self._spt, self._child, self._log = spt, child, log
        self._requests, self._replies = child.stdin, child.stdout
        self._doing = ""

    def send(self, doing: str, call: str, **arguments: Any) -> None:
        """Ask the driver to run its method `call`. `doing` describes the request, for an error message."""
        self._doing = doing
        with suppress(OSError):  # if the process has ended, `receive` says why
            self._requests.write(json.dumps({"call": call, **arguments}, default=str).encode() + b"\n")
            self._requests.flush()

    def receive(self) -> dict[str, Any]:
        reply = {"error": "", "see_log": True}
        for line in self._replies:
            with suppress(ValueError):  # a wrapper script may print before the driver starts
                if line.startswith(b"{"):
                    reply = json.loads(line)
                    break
        if "error" not in reply:
            return reply
        cause = " ".join(str(reply["error"]).split()) or f"it ended with status {self._child.wait()}"
        logged = self._last_error() if reply.get("see_log") else ""
        raise AuditError(f"{self._spt.python} failed in {self._spt.checkout} while {self._doing}: {cause}.{logged}")

    def ask(self, doing: str, call: str, **arguments: Any) -> dict[str, Any]:
        self.send(doing, call, **arguments)
        return self.receive()

    def _last_error(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
        errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", self._log.read().decode(errors="replace"), re.MULTILINE)
        return f" Its last error: {errors[-1][:500].strip()}" if errors else ""


@contextmanager
def launch(spt: SptCheckout, threads: int | None = None) -> Iterator[DriverProcess]:
    """Start the driver in the user's interpreter, and kill it when the block ends."""
    command = [spt.python, str(Path(__file__).with_name("driver.py")), str(spt.checkout)]
    environment = {**os.environ, **({"OMP_NUM_THREADS": str(threads)} if threads else {})}
    with tempfile.TemporaryFile() as log:
        try:
            child = subprocess.Popen(
                command, cwd=spt.checkout, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        except OSError as error:
            raise AuditError(f"Cannot run {spt.python}: {error.strerror}.") from error
        try:
            yield DriverProcess(spt, child, log)
        finally:
            child.kill()
            with suppress(BrokenPipeError), child:  # closing flushes a request that it never read
                pass


def guard_override(module: str) -> str:
    """The Hydra override that switches the guard on, to be added to the training command."""
    return f"+callbacks.guard._target_={module}.Guard"


def write_guard(folder: Path) -> Path:
    """Copy the guard into a folder, over any older copy. It is not imported, since that needs Lightning."""
    target = folder / f"{GUARD_MODULE}.py"
    write_whole(target, (Path(__file__).parent.parent / "guard.py").read_bytes(), signature=b'"""lidaraudit guard:')
    return target
