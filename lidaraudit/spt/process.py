"""Reaches the user's own SPT: runs the driver in their interpreter, and writes the guard into their checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from lidaraudit.errors import AuditError, UserCodeError
from lidaraudit.settings.values import PathLike
from lidaraudit.storage import write_whole

GUARD_MODULE = "lidaraudit_guard"
START_SECONDS = 600.0  # importing SPT from a cluster's shared disk can take minutes
READ_SECONDS = 60.0  # for the user's reader, on the smallest tile

_DRIVER = Path(__file__).with_name("driver") / "main.py"
_LOG_TAIL = 100_000  # bytes
_FRAMES_SHOWN = 12
_LOGGED_ERROR = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_STACK_DUMP = re.compile(r"(?:Fatal Python error: (?P<signal>[^\n]*)|Timeout \([\d:.]+\)!)\n(?P<stacks>.*)", re.DOTALL)
_DUMPED_FRAME = re.compile(r'File "(.+)", line (\d+) in (.*)')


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
        folder = folder.resolve() if ".." in folder.parts else folder.absolute()
        # Not resolved: a virtual environment's interpreter is a link, and is known by its own place.
        return SptCheckout(folder, str(Path(found).absolute()))


class DriverProcess:
    """A running driver, which answers each JSON request with one reply."""

    def __init__(self, spt: SptCheckout, child: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
        assert child.stdin and child.stdout
        self._spt, self._child, self._log = spt, child, log
        self._requests, self._replies = child.stdin, child.stdout
        self._doing, self._seconds = "", 0.0
        self.has_ended = False

    def send(self, doing: str, call: str, *, seconds: float = 0, **arguments: Any) -> None:
        """Ask the driver to run `call`, and to end after `seconds` if it hangs. `doing` is for an error message."""
        self._doing, self._seconds = doing, seconds
        request = {"call": call, "seconds": seconds, **arguments}
        with suppress(OSError):  # if the process has ended, `receive` says why
            self._requests.write(json.dumps(request, default=str).encode() + b"\n")
            self._requests.flush()

    def receive(self) -> dict[str, Any]:
        """Raises `UserCodeError` when the request failed."""
        if (reply := self._next_reply()) is None:
            reply = self._last_words()
        if "error" not in reply:
            return reply
        errors = _LOGGED_ERROR.findall(self._log_tail()) if reply.get("see_log") else []
        logged = f" Its last error: {errors[-1][:500].strip()}" if errors else ""
        cause = str(reply["error"]).rstrip(".")
        message = f"{self._spt.python} failed in {self._spt.checkout} while {self._doing}: {cause}.{logged}"
        raise UserCodeError(message, cause, [self._frame(*frame) for frame in reply["frames"][-_FRAMES_SHOWN:]])

    def ask(self, doing: str, call: str, **arguments: Any) -> dict[str, Any]:
        self.send(doing, call, **arguments)
        return self.receive()

    def _next_reply(self) -> dict[str, Any] | None:
        for line in self._replies:
            with suppress(ValueError):  # a wrapper script may print before the driver starts
                if line.startswith(b"{"):
                    return json.loads(line)
        return None

    def _last_words(self) -> dict[str, Any]:
        """A reply for a process that has ended, from what `faulthandler` wrote to its log."""
        self.has_ended, status = True, self._child.wait()
        if not (dump := _STACK_DUMP.search(self._log_tail())):
            return {"error": f"it ended with status {status}", "frames": [], "see_log": True}
        # Each thread has a stack, with its innermost frame first. Ours is the one that holds the driver.
        stacks = dump["stacks"].encode().decode("unicode_escape", "replace")  # as it writes what is not ASCII
        stack = next((each for each in stacks.split("\n\n") if str(_DRIVER) in each), "")
        frames = [frame for frame in _DUMPED_FRAME.findall(stack.partition(str(_DRIVER))[0]) if frame[0][0] != "<"]
        cause = f"it crashed ({dump['signal']})" if dump["signal"] else f"it hung for {self._seconds:,.0f} s"
        return {"error": cause, "frames": [each for each in frames[::-1] if Path(each[0]).parent != _DRIVER.parent]}

    def _frame(self, file: str, line: object, function: str, code: str | None = None) -> str:
        where = f"{file.removeprefix(f'{self._spt.checkout}{os.sep}')}, line {line}, in {function}"
        return f"{where}: {code[:200]}" if code else where

    def _log_tail(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
        return self._log.read().decode(errors="replace")


@contextmanager
def launch(spt: SptCheckout, threads: int | None = None) -> Iterator[DriverProcess]:
    """Start the driver in the user's interpreter, and kill it when the block ends."""
    command = [spt.python, str(_DRIVER), str(spt.checkout)]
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


class LiveDataset(ExitStack):
    """The user's dataset class, built in their interpreter. It is built again after a crash, and ends when closed."""

    config: dict[str, Any]
    """The composed config. It must be set before `process` is asked for."""

    def __init__(self, spt: SptCheckout) -> None:
        super().__init__()
        self.spt = spt
        self._process: DriverProcess | None = None
        self._is_built = False

    def start(self) -> DriverProcess:
        """Let the interpreter import its libraries, without waiting for it."""
        if self._process is None or self._process.has_ended:
            self._process, self._is_built = self.enter_context(launch(self.spt)), False
            self._process.send("importing its libraries", "dataset.prepare", seconds=START_SECONDS)
        return self._process

    @property
    def process(self) -> DriverProcess:
        process = self.start()
        if not self._is_built:
            process.receive()
            process.ask("building the dataset", "dataset.build", config=self.config, seconds=START_SECONDS)
            self._is_built = True
        return process


def guard_override(module: str) -> str:
    """The Hydra override that switches the guard on, to be added to the training command."""
    return f"+callbacks.guard._target_={module}.Guard"


def write_guard(folder: Path) -> Path:
    """Copy the guard into a folder, over any older copy. It is not imported, since that needs Lightning."""
    target = folder / f"{GUARD_MODULE}.py"
    write_whole(target, (Path(__file__).parent.parent / "guard.py").read_bytes(), signature=b'"""lidaraudit guard:')
    return target
