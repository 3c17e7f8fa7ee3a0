"""How a replay is run."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from lidaraudit.config.settings import Batching
from lidaraudit.config.training import TrainingConfig
from lidaraudit.errors import AuditError

if TYPE_CHECKING:
    from lidaraudit.cluster.connection import Cluster

MAX_EPOCHS = 1_000_000_000


def check_device(name: str) -> str:
    """Whether it exists is for the torch that will use it to say."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise AuditError(f"The device is {name!r}; it must be auto, cpu, cuda or cuda:N.")
    return name


@dataclass(frozen=True)
class ReplayOptions:
    epochs: int | None = None
    """None takes the config's `trainer.max_epochs`."""
    seed: int = 0
    device: str = "auto"
    batching: Batching = "shuffle"
    drop_last: bool = False
    bucket_batches: int = 100
    """Batches in each bucket that is sorted by cloud size."""
    pool_buckets: int = 100
    """Buckets in each pool whose batches are shuffled together."""
    harmless: tuple[str, ...] = ()
    fail_fast: bool = False
    max_cases: int = 10
    out: Path | None = None
    """Where case folders go. None writes none."""
    full: bool = False
    max_batch_points: int | None = None
    memory: int | None = None
    """The workspace's budget in bytes. None takes a share of the machine's memory."""
    workers: int | None = None
    cache: bool = True
    cluster: "Cluster | None" = None
    command: tuple[str, ...] = ()
    """Recorded in each case."""

    def __post_init__(self) -> None:
        check_device(self.device)
        if self.batching not in get_args(Batching):
            raise AuditError(f"batching is {self.batching!r}; it must be one of {', '.join(get_args(Batching))}.")
        for name in ("epochs", "bucket_batches", "pool_buckets", "max_batch_points", "memory", "workers"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise AuditError(f"{name} is {value}; it must be at least 1.")

    def epochs_of(self, config: TrainingConfig) -> int:
        """How many epochs to run."""
        epochs = self.epochs or config.max_epochs
        if not epochs:
            raise AuditError(
                f"{config.source} does not say how long training runs. Give --set trainer.max_epochs=N, or say how "
                "many epochs to replay with --epochs."
            )
        if epochs > MAX_EPOCHS:
            raise AuditError(f"{epochs:,} epochs is more than the limit of {MAX_EPOCHS:,}.")
        return epochs
