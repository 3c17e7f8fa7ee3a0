"""Answers requests about the user's SPT, in their interpreter: `main.py CHECKOUT`.

Each line of standard input is a JSON request, and gets one line of JSON in reply. There is no model and no training.
"""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any


def load_package() -> None:
    """Import lidaraudit by its path. Its parent folder holds libraries for another Python, so it is not searched."""
    spec: Any = importlib.util.spec_from_file_location("lidaraudit", Path(__file__).parents[2] / "__init__.py")
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def serve(checkout: Path) -> None:
    # Whatever the user's code prints, or reads, must not reach the pipes.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(2)
    sys.path[0] = os.environ["PROJECT_ROOT"] = str(checkout)  # as SPT's train.py sets them
    load_package()
    from lidaraudit.spt.driver import batches, building, dataset

    services = {"batches": batches.BatchService(checkout), "dataset": dataset.DatasetService(checkout)}
    for line in requests:
        request = json.loads(line)
        service, method = request.pop("call").split(".")
        if seconds := request.pop("seconds"):  # This writes where the code hangs, even inside a C library.
            faulthandler.dump_traceback_later(seconds, file=2, exit=True)
        try:
            reply = getattr(services[service], method)(**request)
        except (Exception, SystemExit) as error:
            reply = building.describe_error(error)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
