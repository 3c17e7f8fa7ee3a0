"""Runs Python in a fork of one interpreter that has imported torch and Lightning, since that import takes seconds."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["pytorch_lightning", "h5py", "hydra", "pytest"])


def popen(command, **options):
    """Takes the place of `subprocess.Popen`. Any program but this Python is started as usual."""
    return (ForkedPython if command[0] == sys.executable else subprocess.Popen)(command, **options)


def train(checkout, *overrides):
    """The exit status and the output of `python -m src.train OVERRIDES`."""
    command = [sys.executable, "-m", "src.train", *overrides]
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryFile("w+") as log:
        with ForkedPython(command, checkout, environment, stdin=subprocess.PIPE, stdout=log, stderr=log) as process:
            status = process.wait(timeout=300)
        log.seek(0)
        return status, log.read()


class ForkedPython:
    """A process of its own, with as much of the interface of `Popen` as the tests need."""

    def __init__(self, command, cwd, env, stdin, stdout, stderr):
        assert stdin == subprocess.PIPE
        (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(our_output, "wb"), os.fdopen(our_input, "rb")
        if stdout != subprocess.PIPE:
            os.dup2(stdout.fileno(), their_output)
        # A file descriptor can be sent to the new process only as a Connection.
        streams = [Connection(each) for each in (their_input, their_output, os.dup(stderr.fileno()))]
        self._process = _SERVER.Process(target=_run_python, args=(command[1:], cwd, env, streams))
        self._process.start()
        for stream in streams:
            stream.close()

    def kill(self):
        self._process.kill()

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.exitcode is None:
            self.kill()
            raise TimeoutError
        return self._process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        self.stdout.close()
        self.stdin.close()


def _run_python(arguments, folder, environment, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # so that a DataLoader's workers start quickly too
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
