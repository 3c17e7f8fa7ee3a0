"""Records what the user's dataset class depends on, so that a lock can tell when it is out of date."""

from __future__ import annotations

import ast
import os
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

# Importing any part of SPT imports these folders of src/ too, but they take no part in making a dataset.
_UNRELATED = ("models", "nn", "loss", "metrics", "optim", "callbacks", "visualization", "dependencies")
# These take part, but read no setting of the datamodule and no list of tiles.
_GENERAL = ("data", "transforms", "utils")
_FRAMEWORKS = ("torch", "pytorch_lightning", "lightning")
_NOT_A_CALL = ("<frozen importlib", str(Path(__file__).parent))
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]), "/proc/", "/sys/", "/dev/")


class InputRecorder:
    """Notes the files, folders and environment variables that the user's own code looks at, from now on."""

    def __init__(self, checkout: Path) -> None:
        self._unrelated, self._general = (
            tuple(f"{checkout / 'src' / name}{os.sep}" for name in names) for names in (_UNRELATED, _GENERAL)
        )
        self._paths: set[str] = set()
        self._installed: set[str] = set()
        self._preloaded = set(sys.modules)
        self.variables: dict[str, str | None] = {}
        sys.addaudithook(self._on_event)
        # Python raises no audit event for these.
        for owner, names in ((os.path, ("exists", "isfile", "isdir")), (Path, ("exists", "is_file", "is_dir"))):
            for name in names:
                setattr(owner, name, self._noting_path(getattr(owner, name)))
        environment: Any = type(os.environ)
        environment.__getitem__ = self._noting_variable(environment.__getitem__)

    def paths(self) -> list[str]:
        """Those that were looked at so far, and the user's modules."""
        return sorted({*self._modules(), *(path for path in self._paths if self._is_users(path))})

    def names_in_code(self) -> set[str]:
        """Every name and string in the modules that could read a setting of the datamodule."""
        names = set()
        for file in (file for file in self._modules() if not file.startswith(self._general)):
            for node in ast.walk(ast.parse(Path(file).read_bytes())):
                for field in ("id", "arg", "attr", "value"):
                    if isinstance(name := getattr(node, field, None), str):
                        names.add(name)
        return names

    def add_classes(self, *kinds: type) -> None:
        """Count the modules of these classes and of their bases as the user's, even where they are installed."""
        for module in {base.__module__ for kind in kinds for base in kind.__mro__}:
            file = getattr(sys.modules.get(module), "__file__", None)
            if file and not module.startswith(_FRAMEWORKS) and "-packages" in file:
                self._installed.add(file)

    def _modules(self) -> set[str]:
        # torch writes a private module of its own into a temporary folder.
        new = [each for name, each in sys.modules.items() if name not in self._preloaded and not name.startswith("_")]
        files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in new)
        return self._installed | {file for file in files if file.endswith(".py") and self._is_users(file)}

    def _is_users(self, path: str) -> bool:
        if "site-packages" in path or "dist-packages" in path or "__pycache__" in path:
            return path in self._installed
        return path.startswith(os.sep) and not path.startswith((*_LIBRARIES, *self._unrelated))

    def _asked_by_user(self, frame: FrameType | None) -> bool:
        """Whether the user's code made this call, directly or through a library, and not by importing one."""
        while frame and ((file := frame.f_code.co_filename) == __file__ or not file.startswith(_NOT_A_CALL)):
            if self._is_users(file) and not file.startswith(self._general):
                return True
            frame = frame.f_back
        return False

    def _note(self, path: Any) -> None:
        with suppress(TypeError):  # a file descriptor
            if self._asked_by_user(sys._getframe(1)):
                self._paths.add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in ("open", "os.listdir", "os.scandir", "sqlite3.connect") and not writes:
            self._note(arguments[0])

    def _noting_path(self, test: Callable[..., bool]) -> Callable[..., bool]:
        def noting(path: Any, **options: Any) -> bool:
            # One that is there will be listed or read, if it matters.
            if not (found := test(path, **options)) and not os.path.lexists(path):
                self._note(path)
            return found

        return noting

    def _noting_variable(self, read: Callable[[Any, str], str]) -> Callable[[Any, str], str]:
        def noting(environment: Any, name: str) -> str:
            frame: Any = sys._getframe(1)
            while frame.f_code.co_name in ("get", "getenv", "__contains__"):
                frame = frame.f_back
            # Libraries read many variables of their own, so only a direct call counts.
            if not (self._is_users(frame.f_code.co_filename) and self._asked_by_user(frame)):
                return read(environment, name)
            self.variables[name] = None
            self.variables[name] = value = read(environment, name)
            return value

        return noting
