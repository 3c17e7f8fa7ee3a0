"""lidaraudit guard: keep a Superpoint Transformer run alive when its on-device chain fails, and say why.

This file runs inside SPT's environment, on Python 3.8 and later. It imports nothing else of lidaraudit.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
import json
import logging
import os
import platform
import random
import re
import shutil
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
import yaml

try:
    from numba import _helperlib as numba_rng
except ImportError:
    numba_rng = None

log = logging.getLogger("lidaraudit.guard")

CASE_FORMAT = 1
SPLITS = ("train", "val", "test")
SPLIT_OF_STAGE = {"train": "train", "sanity_check": "val", "validate": "val", "test": "test", "predict": "test"}
JUDGED_AT = "OnTheFlyHorizontalEdgeFeatures"
HOOK = "the batch hook"  # whatever runs outside the chain's own steps, such as collation
# The crash rate is taken over at least this many batches, so that one early crash does not stop a run.
MIN_BATCHES = 100
FATAL = re.compile(
    r"CUDA (error|driver|kernel|runtime)|CU(BLAS|DNN|SOLVER|SPARSE|RAND)_|cuDNN error|NCCL|NVIDIA driver"
    r"|device-side assert|out of memory|can't allocate memory|cannot allocate memory|not enough memory|bad_alloc",
    re.IGNORECASE,
)


class GuardError(RuntimeError):
    """The guard stops the run: there were too many crashes, or every try of a batch failed."""


def derive_seed(*parts: object) -> int:
    """A seed made from `parts`. It has 32 bits, which is all that numpy and numba take."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big")


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed every generator that a chain draws from, then put each back as it was."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    # np.random.seed does not reach compiled code. These helpers do, and can also restore its state.
    compiled = [numba_rng.rnd_get_np_state_ptr(), numba_rng.rnd_get_py_state_ptr()] if numba_rng else []
    undo: list[Callable[[], object]] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        *(partial(generator.set_state, generator.get_state()) for generator in generators),
        *(partial(numba_rng.rnd_set_state, pointer, numba_rng.rnd_get_state(pointer)) for pointer in compiled),
    ]
    try:
        random.seed(seed)
        np.random.seed(seed)
        for generator in generators:
            generator.manual_seed(seed)
        for pointer in compiled:
            numba_rng.rnd_seed(pointer, seed)
        yield
    finally:
        for restore in undo:
            restore()


class Source(NamedTuple):
    """Where a cloud came from, and the seed that its own transform ran under."""

    path: str
    item: int
    seed: int


class Tracked(torch.utils.data.Dataset):
    """A dataset whose clouds carry their `Source`, from worker processes too."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._paths = [os.path.abspath(path) for path in getattr(dataset, "processed_paths", ())]  # noqa: PTH100
        self._loads = 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        # A dataset's own `__getitems__` would let the loader go round this class.
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, item: Any) -> Any:
        if not isinstance(item, (int, np.integer)):
            return self.dataset[item]
        self._loads += 1
        return self.load(int(item), derive_seed(torch.initial_seed(), self._loads, int(item)))

    def load(self, item: int, seed: int) -> Any:
        with seeded(seed):
            cloud = self.dataset[item]
        path = self._paths[item] if len(self._paths) == len(self) else f"item {item}"
        if hasattr(cloud, "__dict__"):
            vars(cloud)["_lidaraudit_source"] = Source(path, item, seed)
        return cloud


def _sources(clouds: Any) -> list[Source]:
    """The `Source` of each cloud. Empty unless every cloud carries one."""
    found: list[Any] = [getattr(cloud, "__dict__", {}).get("_lidaraudit_source") for cloud in _as_list(clouds)]
    return found if all(found) else []


def _as_list(clouds: Any) -> Sequence[Any]:
    return clouds if isinstance(clouds, (list, tuple)) else [clouds]


class Level(NamedTuple):
    """The size of one level of a batch. It holds only shapes, since reading a value would stall the GPU."""

    nodes: int
    edges: int | None
    has_parents: bool


def _hierarchy(batch: Any) -> dict[int, Any]:
    start = getattr(batch, "start_i_level", 0)
    levels = getattr(batch, "_list", None) or [batch[start + i] for i in range(getattr(batch, "num_levels", 0))]
    return dict(enumerate(levels, start))


def _level(data: Any) -> Level:
    # PyG's attribute look-up is slow, and this runs for every level after every step.
    get = data._store._mapping.get if hasattr(data, "_store") else partial(getattr, data)
    pos, edges = get("pos", None), get("edge_index", None)
    nodes = getattr(data, "num_nodes", 0) if pos is None else pos.shape[0]
    return Level(nodes, None if edges is None else edges.shape[1], get("super_index", None) is not None)


def _faults(levels: dict[int, Level]) -> list[tuple[str, int]]:
    """The outcome and level of each fault, the worst first: lost parents, a lost edge list, an empty one."""
    orphans = [("broken", i) for i, level in levels.items() if i + 1 in levels and not level.has_parents]
    edgeless = sorted((level.edges is not None, i) for i, level in levels.items() if i > 0 and not level.edges)
    return orphans + [("edgeless", i) for _, i in edgeless]


@dataclass
class Attempt:
    """One run of a chain, watched step by step."""

    seed: int
    output: Any = None
    error: Exception | None = None
    running: str = ""
    steps: list[tuple[str, dict[int, Level]]] = field(default_factory=list)
    positions: list[torch.Tensor] = field(default_factory=list)
    judged: int | None = None
    """The index in `steps` of the batch that the edge features were given."""

    def note(self, step: str, batch: Any) -> None:
        levels = _hierarchy(batch)
        self.steps.append((step, {i: _level(data) for i, data in levels.items()}))
        if self.judged is None and (pos := getattr(levels.get(1), "pos", None)) is not None:
            self.positions.append(pos)

    def run_step(self, transform: Callable[[Any], Any], batch: Any) -> Any:
        if not self.steps:
            self.note("", batch)
        self.running = name = getattr(transform, "__name__", type(transform).__name__)
        if name == JUDGED_AT and self.judged is None:
            self.judged = len(self.steps) - 1
        batch = transform(batch)
        self.running = ""
        self.note(name, batch)
        return batch

    def failure(self) -> dict[str, Any] | None:
        """The fields of lidaraudit's `Failure`, or None for a healthy batch."""
        exception = f"{type(self.error).__name__}: {self.error}" if self.error else ""
        raised_in = (self.running or HOOK) if self.error else ""
        judged, end = [] if self.judged is None else [self.judged], [] if self.error else [len(self.steps) - 1]
        for at in judged + end:
            for outcome, level in _faults(self.steps[at][1]):
                while at > 0 and (outcome, level) in _faults(self.steps[at - 1][1]):
                    at -= 1
                if outcome == "broken" and not exception:
                    exception, raised_in = f"MissingParents: level {level} has no super_index", "the model"
                return _failure(outcome, level, self.steps[at][0], exception, raised_in)
        return _failure("broken", None, raised_in, exception, raised_in) if self.error else None

    def counts(self) -> list[dict[str, Any]]:
        """Nodes and edges after each step. What the hook returned is left out when it is the last step's output."""
        repeated = len(self.steps) > 1 and self.steps[-1] == (HOOK, self.steps[-2][1])
        return [_step_counts(*step) for step in (self.steps[:-1] if repeated else self.steps)]

    def survivors(self, clouds: Sequence[Any]) -> dict[int, list[float]]:
        """The clouds with superpoints still in the batch, each with their middle in world coordinates."""
        for kept in reversed(self.positions):  # back to before any jitter or rotation
            found = {}
            for i, levels in enumerate(map(_hierarchy, clouds)):
                pos = getattr(levels.get(1), "pos", None)
                if pos is not None and (mine := torch.isin(_row_keys(pos), _row_keys(kept))).any():
                    offset = getattr(levels[min(levels)], "pos_offset", None)
                    middle = pos.cpu()[mine].double().mean(dim=0)
                    found[i] = (middle if offset is None else middle + offset.cpu().reshape(-1)).tolist()
            if found:
                return found
        return {}


def _failure(*values: Any) -> dict[str, Any]:
    return dict(zip(("outcome", "level", "step", "exception", "raised_in"), values))


def _row_keys(pos: torch.Tensor) -> torch.Tensor:
    bits = pos.detach().cpu().float().contiguous().view(torch.int32).long().reshape(len(pos), pos.shape[1:].numel())
    return (bits * 1_000_003 ** torch.arange(bits.shape[1])).sum(dim=1)


def _is_fatal(error: BaseException | None) -> bool:
    """Whether the machine is at fault. After a CUDA fault or with no memory left, a retry would hide the cause."""
    if error is None:
        return False
    named = type(error).__name__ in ("OutOfMemoryError", "AcceleratorError", "CudaError")
    worded = isinstance(error, (RuntimeError, OSError)) and FATAL.search(str(error)) is not None
    return isinstance(error, MemoryError) or named or worded or _is_fatal(error.__cause__)


@dataclass
class BatchJob:
    """Everything that is needed to run one batch, and to run it again."""

    run: Callable[[Any], Any]
    chains: Sequence[Any]
    """Whatever `run` may call that has `.transforms`."""
    device: torch.device
    stage: str
    dataset: Tracked | None = None
    move: Callable[[list[Any]], Any] = list
    datamodule: Any = None

    def attempt(self, clouds: Any, seed: int) -> Attempt:
        attempt = Attempt(seed)
        originals = [(chain, chain.transforms) for chain in self.chains if hasattr(chain, "transforms")]
        try:
            for chain, transforms in originals:
                chain.transforms = [partial(attempt.run_step, transform) for transform in transforms]
            with seeded(seed, self.device):
                attempt.output = self.run(clouds)
        except Exception as error:
            if _is_fatal(error):
                raise
            attempt.error = error
            traceback.clear_frames(error.__traceback__)  # they hold the batch's tensors
        else:
            attempt.note(HOOK, attempt.output)
        finally:
            for chain, transforms in originals:
                chain.transforms = transforms
        return attempt

    def reload(self, sources: Sequence[Source]) -> Any:
        assert self.dataset is not None
        return self.move([self.dataset.load(source.item, source.seed) for source in sources])

    def describe(self, attempt: Attempt, failure: dict[str, Any], sources: Sequence[Source]) -> dict[str, Any]:
        """A failed attempt as plain data. `suspects` are places in the batch."""
        places = attempt.survivors(self.reload(sources)) if sources else {}
        suspects = list(places or range(len(sources)))
        if len(suspects) == len(sources) > 1 and attempt.error and failure["outcome"] == "broken":
            alone = [self.attempt(self.reload([source]), attempt.seed).failure() for source in sources]
            suspects = [i for i in suspects if _kind(alone[i]) == _kind(failure)] or suspects
        error = attempt.error
        return {
            **failure,
            "split": SPLIT_OF_STAGE[self.stage],
            "stage": self.stage,
            "chain_seed": attempt.seed,
            "device": self.device.type,
            "clouds": [{"path": source.path} for source in sources],
            "load_seeds": [source.seed for source in sources],
            "suspects": suspects,
            "centres": [{"cloud": i, "world": places[i]} for i in suspects if len(places.get(i, ())) == 3],
            "steps": attempt.counts(),
            "traceback": "".join(traceback.format_exception(type(error), error, error.__traceback__)) if error else "",
        }


def _step_counts(step: str, levels: dict[int, Level]) -> dict[str, Any]:
    counts = [levels.get(i, Level(0, None, False)) for i in range(max(levels, default=-1) + 1)]
    return {"step": step or "(loaded)", "nodes": [c.nodes for c in counts], "edges": [c.edges for c in counts]}


def _kind(failure: Mapping[str, Any] | None) -> str:
    """Such as `edgeless-TypeError`, `edgeless-silent` or `broken-KeyError`."""
    return f"{failure['outcome']}-{failure['exception'].partition(':')[0] or 'silent'}" if failure else "ok"


def datamodule_job(
    datamodule: Any, hook: Callable[..., Any], device: torch.device, stage: str, index: int = 0
) -> BatchJob:
    """The job of a datamodule's `on_after_batch_transfer`."""

    def move(clouds: list[Any]) -> Any:
        return datamodule.transfer_batch_to_device(datamodule.on_before_batch_transfer(clouds, index), device, index)

    chains = [getattr(datamodule, f"on_device_{split}_transform", None) for split in SPLITS]
    dataset = getattr(datamodule, f"{SPLIT_OF_STAGE[stage]}_dataset", None)
    tracked = dataset if isinstance(dataset, Tracked) else None
    return BatchJob(lambda clouds: hook(clouds, index), chains, device, stage, tracked, move, datamodule)


def config_text(datamodule: Any) -> str:
    """Resolved settings that build the same datamodule again."""
    target = f"{type(datamodule).__module__}.{type(datamodule).__qualname__}"
    return yaml.safe_dump({"datamodule": {**_plain(datamodule.hparams), "_target_": target}})


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        plain = {}
        for key in value:
            with suppress(Exception):  # a Hydra value that is unset, which training therefore never reads
                plain[key] = _plain(value[key])
        return plain
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return value if type(value) in (type(None), bool, int, float) else str(value)


def _write_case(folder: Path, record: dict[str, Any], datamodule: Any, copies: dict[str, Path]) -> None:
    """Write a case folder. `copies` says where earlier cases keep each cloud, so that it is stored once."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
        draft, clouds = Path(scratch, "case"), []
        (draft / "clouds").mkdir(parents=True)
        for i, cloud in enumerate(record["clouds"]):
            file = f"clouds/{i}-{Path(cloud['path']).name[-100:]}"
            try:
                os.link(copies[cloud["path"]], draft / file)
            except (KeyError, OSError):
                shutil.copyfile(cloud["path"], draft / file)
            clouds.append({**cloud, "file": file, "sha256": hashlib.sha256((draft / file).read_bytes()).hexdigest()})
        (draft / "case.json").write_text(json.dumps({**record, "clouds": clouds}, indent=1), encoding="utf-8")
        if datamodule is not None:
            (draft / "config.yaml").write_text(config_text(datamodule), encoding="utf-8")
        draft.rename(folder)
    copies.update((cloud["path"], folder / cloud["file"]) for cloud in clouds)


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), "torch": str(torch.__version__), "lightning": pl.__version__}


class Guard(pl.Callback):
    """Retry a batch whose on-device chain fails, and record each failure.

    Args:
        tries: Seeds to try on a batch's own clouds.
        substitutions: Sets of other clouds to try after that, in training only.
        max_crash_rate: Stop the run once a greater share of batches would have crashed.
        out: The folder for records and cases. By default `guard` in the trainer's root folder.
        max_cases: Case folders to write, per process.
        seed: The root of every batch's seed. By default torch's own, which `seed_everything` sets.
    """

    def __init__(
        self,
        tries: int = 3,
        substitutions: int = 10,
        max_crash_rate: float = 0.1,
        out: str | Path | None = None,
        max_cases: int = 10,
        seed: int | None = None,
    ) -> None:
        if tries < 1 or substitutions < 0 or max_cases < 0 or not 0 <= max_crash_rate <= 1:
            raise ValueError("Guard needs tries >= 1, substitutions >= 0, max_cases >= 0 and 0 <= max_crash_rate <= 1.")
        self.tries, self.substitutions, self.max_crash_rate = tries, substitutions, max_crash_rate
        self.out, self.max_cases, self.seed = out, max_cases, seed
        self.rank = self.epoch = self.step = 0
        self._root = "."
        self._total: Counter[tuple[str, ...]] = Counter()
        self._counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        self._said: set[object] = set()
        self._cases: set[object] = set()
        self._copies: dict[str, Path] = {}

    def wrap(
        self, transform: Any, collate: Any = None, dataset: Any = None, split: str = "train", datamodule: Any = None
    ) -> GuardedTransform:
        """Guard `transform` in a plain loop. With `collate`, the result takes a list of clouds.

        Clouds from a `Tracked` `dataset` are named, reloaded and substituted. Others are copied before each try.
        The `datamodule` that made them gives cases their config.
        """
        stage = {"train": "train", "val": "validate", "test": "test"}[split]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank = torch.distributed.get_rank()
        return GuardedTransform(self, transform, collate, dataset, stage, datamodule)

    def process(self, job: BatchJob, clouds: Any) -> Any:
        """The chain's output for this batch, or for the clouds that replaced it."""
        split = SPLIT_OF_STAGE[job.stage]
        counts, sources = self._counts[split], _sources(clouds) if job.dataset is not None else []
        # `metrics` restarts `batch`, and a plain loop has no epoch or step. Seeds made from it would repeat.
        batch, ever = counts["batches",], self._total["begun", split]
        root = torch.initial_seed() if self.seed is None else self.seed
        seeds = map(partial(derive_seed, root, self.rank, job.stage, self.epoch, self.step, ever), itertools.count())
        self._count(split, ("batches",), ("begun", split), *(("seen", source.path) for source in set(sources)))
        if not sources:
            self._warn_once("unnamed", "the clouds carry no path, so they cannot be named, substituted or saved.")
        # An edgeless batch that raised nothing is what training would have used, so it is the last resort.
        last_resort = error = None
        stand_ins = self._stand_ins(job, sources, derive_seed(root, self.rank, self.epoch, ever))
        for number in range(self.tries + (self.substitutions if split == "train" and sources else 0)):
            if not sources:
                clouds, given = copy.deepcopy(clouds), clouds
            elif number == 0:
                given = clouds
            else:
                given = job.reload(sources) if number < self.tries else next(stand_ins)
            used = _sources(given) if sources else []
            attempt = job.attempt(given, next(seeds))
            failure = attempt.failure()
            if failure is None:
                if not attempt.steps[-1][1]:
                    self._warn_once("flat", f"the {split} chain's output is no hierarchy, so its levels go unchecked.")
                if number >= self.tries:
                    self._count(split, ("substituted",))
                return attempt.output
            record = {**job.describe(attempt, failure, used), "seed": root, "batch": batch, "try": number}
            self._record(job, record)
            if number == 0:
                suspects = {("cloud", used[i].path) for i in record["suspects"]}
                self._count(split, ("failures",), ("error", _kind(failure)), *suspects)
                if failure["exception"]:
                    self._count_crash(split, attempt.error)
            error = attempt.error or error
            if not failure["exception"] and last_resort is None:
                last_resort = attempt.output
            if last_resort is not None and number >= self.tries:
                break
        if last_resort is None:
            names = ", ".join(source.path for source in sources) or "its clouds"
            raise GuardError(f"Every try failed for {split} batch {batch} ({names}). See {self._folder()}.") from error
        self._count(split, ("kept_edgeless",))
        return last_resort

    def metrics(self, split: str = "train") -> dict[str, float]:
        """Counts and rates since the last call, for this process. Rates are of batches, at their first try."""
        counts = self._counts.pop(split, Counter())
        if not counts:
            return {}
        values: dict[str, float] = {name: counts[name,] for name in ("batches", "substituted", "kept_edgeless")}
        for key in sorted({*counts, ("failures",), ("crashes",)}):
            if key[0] in ("failures", "crashes", "error", "cloud"):
                name = f"cloud/{self._label(key[1])}" if key[0] == "cloud" else "/".join(key)
                values[name] = counts[key]
                values[f"{name}_rate"] = counts[key] / counts[("seen", key[1]) if key[0] == "cloud" else ("batches",)]
        return {f"guard/rank{self.rank}/{split}/{name}": float(value) for name, value in values.items()}

    def _label(self, path: str) -> str:
        """The shortest ending of a path that no other cloud shares."""
        others = [Path(key[1]).parts for key in self._total if key[0] == "seen" and key[1] != path]
        parts = Path(path).parts
        endings = (parts[-n:] for n in range(1, len(parts)))
        return "/".join(next((e for e in endings if all(other[-len(e) :] != e for other in others)), parts))

    def _count(self, split: str, *keys: tuple[str, ...]) -> None:
        self._counts[split].update(keys)
        self._total.update(keys)

    def _stand_ins(self, job: BatchJob, sources: Sequence[Source], seed: int) -> Iterator[Any]:
        """Batches of other clouds. Once those are spent, the batch's own clouds one at a time."""
        assert job.dataset is not None
        own = [source.item for source in sources]
        others = sorted(set(range(len(job.dataset))) - set(own))
        random.Random(seed).shuffle(others)
        groups = [others[start : start + len(own)] for start in range(0, len(others), len(own))]
        for number, group in enumerate(itertools.cycle(groups + [[item] for item in own])):
            yield job.reload([Source("", item, derive_seed(seed, number, item)) for item in group])

    def _count_crash(self, split: str, error: Exception | None) -> None:
        self._count(split, ("crashes",))
        crashes, batches = self._total["crashes",], self._total["batches",]
        if crashes > self.max_crash_rate * max(batches, MIN_BATCHES):
            raise GuardError(
                f"{crashes} of {batches} batches would have crashed, over max_crash_rate={self.max_crash_rate}. "
                f"Mend the data or the config: see {self._folder()}."
            ) from error

    def _folder(self) -> Path:
        return Path(self._root, "guard") if self.out is None else Path(self.out)

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._said:
            self._said.add(key)
            log.warning("lidaraudit guard, rank %d: %s", self.rank, message)

    def _record(self, job: BatchJob, record: dict[str, Any]) -> None:
        paths = [cloud["path"] for cloud in record["clouds"]]
        rates = {i: self._total["cloud", paths[i]] / (self._total["seen", paths[i]] or 1) for i in record["suspects"]}
        blamed = max(rates, key=rates.__getitem__, default=None)
        record = {"format": CASE_FORMAT, "source": "guard", **record, "blamed": blamed, "key": "", "radius": None}
        record.update(rank=self.rank, epoch=self.epoch, global_step=self.step, versions=versions(), command=sys.argv)
        kind, folder = (record["split"], _kind(record), record["step"]), self._folder()
        case = (kind, None if blamed is None else paths[blamed])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"failures-rank{self.rank}.jsonl").open("a", encoding="utf-8") as lines:
                lines.write(json.dumps(record) + "\n")
            stored = paths and all(Path(path).is_file() for path in paths)
            if stored and case not in self._cases and len(self._cases) < self.max_cases:
                self._cases.add(case)
                names = (folder / f"case-rank{self.rank}-{number:03d}" for number in itertools.count(1))
                free = next(name for name in names if not name.exists())
                _write_case(free, record, job.datamodule, self._copies)
        except OSError as error:
            self._warn_once("write", f"cannot write to {folder}: {error}")
        what = record["exception"] or "no exception"
        where = "" if record["level"] is None else f" at level {record['level']}"
        self._warn_once(
            kind,
            f"{record['split']} batch {record['batch']} of epoch {self.epoch} is {record['outcome']}{where} after "
            f"{record['step'] or 'loading'} ({what}), seed {record['chain_seed']}. "
            f"Clouds to blame: {', '.join(paths[i] for i in record['suspects']) or 'unknown'}. "
            f"Further failures of this kind are counted, and recorded in {folder}.\n{record['traceback']}",
        )

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        datamodule = getattr(trainer, "datamodule", None)
        if datamodule is None:
            raise GuardError("The guard needs a datamodule. In a plain loop, use Guard.wrap.")
        self.teardown(trainer, pl_module, stage)  # Lightning skips it after an exception
        self.rank, self._root = trainer.global_rank, trainer.default_root_dir
        for name in (f"{split}_dataset" for split in SPLITS):
            dataset = getattr(datamodule, name, None)
            if dataset is not None and not isinstance(dataset, torch.utils.data.IterableDataset):
                setattr(datamodule, name, Tracked(dataset))
        datamodule.on_after_batch_transfer = partial(
            _guarded_hook, self, datamodule, datamodule.on_after_batch_transfer
        )

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        attributes: Any = vars(trainer.datamodule)  # type: ignore[attr-defined]
        hook: Any = attributes.get("on_after_batch_transfer")
        if getattr(hook, "func", None) is _guarded_hook:
            attributes["on_after_batch_transfer"] = hook.args[-1]
        attributes.update({name: value.dataset for name, value in attributes.items() if isinstance(value, Tracked)})

    def _report(self, trainer: pl.Trainer, split: str) -> None:
        # Loggers write on rank 0 alone. Every rank comes here, failures or not, so the gather cannot hang.
        ranks = [self.metrics(split)]
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            mine, ranks = ranks[0], ranks * trainer.world_size
            torch.distributed.all_gather_object(ranks, mine)
        metrics = {name: value for rank in ranks for name, value in rank.items()}
        if trainer.is_global_zero and metrics:
            for logger in trainer.loggers:
                logger.log_metrics({**metrics, "epoch": trainer.current_epoch}, step=trainer.global_step)
            if any(value for name, value in metrics.items() if name.endswith("/failures")):
                counts = (f"{name.partition('/')[2]}={value:g}" for name, value in metrics.items() if value)
                log.warning("lidaraudit guard, epoch %d: %s", trainer.current_epoch, ", ".join(counts))

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._report(trainer, "train")

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._report(trainer, "val")

    def on_test_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._report(trainer, "test")

    on_predict_epoch_end = on_test_epoch_end


def _guarded_hook(guard: Guard, datamodule: Any, hook: Callable[..., Any], clouds: Any, index: int) -> Any:
    trainer = datamodule.trainer
    guard.epoch, guard.step = trainer.current_epoch, trainer.global_step
    job = datamodule_job(datamodule, hook, trainer.strategy.root_device, trainer.state.stage.value, index)
    return guard.process(job, clouds)


@dataclass
class GuardedTransform:
    """A transform that runs under a guard, for a plain loop. `Guard.wrap` makes one."""

    guard: Guard
    transform: Any
    collate: Callable[[Any], Any] | None
    dataset: Tracked | None
    stage: str
    datamodule: Any

    @property
    def transforms(self) -> list[Any]:
        return self.transform.transforms

    @transforms.setter
    def transforms(self, transforms: list[Any]) -> None:
        self.transform.transforms = transforms

    def __call__(self, clouds: Any) -> Any:
        device = torch.device(getattr(_as_list(clouds)[0], "device", "cpu"))

        def run(given: Any) -> Any:
            return self.transform(self.collate(given) if self.collate else given)

        def move(loaded: list[Any]) -> Any:
            moved = [cloud if device.type == "cpu" else cloud.to(device) for cloud in loaded]
            return moved if isinstance(clouds, (list, tuple)) else moved[0]

        job = BatchJob(run, [self.transform], device, self.stage, self.dataset, move, self.datamodule)
        return self.guard.process(job, clouds)
