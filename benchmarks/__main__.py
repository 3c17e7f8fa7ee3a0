"""`python -m benchmarks [TOPIC ...]`"""

import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

import benchmarks


def topics() -> list[str]:
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name != "__main__"]
    return [name for name in names if hasattr(importlib.import_module(f"benchmarks.{name}"), "run")]


if __name__ == "__main__":
    for topic in sys.argv[1:] or topics():
        print(f"\n{topic}")
        with tempfile.TemporaryDirectory() as folder:
            for figure in importlib.import_module(f"benchmarks.{topic}").run(Path(folder)):
                target = f"  (target: {figure.target})" if figure.target else ""
                print(f"  {figure.what}: {figure.value}{target}", flush=True)
