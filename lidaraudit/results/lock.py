"""What the user's own SPT said about their run. `lidaraudit.lock` stores these fields under the same names."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from lidaraudit.settings.labels import DROPPED, OTHER_CODES, VOID, LabelMap

Split = Literal["train", "val", "test"]
CodeOutcome = int | Literal["void", "dropped", "raises"]
_IDS: dict[CodeOutcome, int | None] = {"void": VOID, "dropped": DROPPED, "raises": None}


@dataclass(frozen=True)
class ListedCloud:
    """One cloud of a split. Its paths start at the data folder."""

    id: str
    raw: str | None
    cloud: str

    @property
    def split(self) -> str:
        """The split whose folder holds it. Under `trainval`, say, training also reads another split's."""
        return next((name for name in self.cloud.split("/") if name in get_args(Split)), "train")


@dataclass(frozen=True)
class Behaviour:
    """How the checkout acts, in the ways that releases and users' patches differ. None could not be tried."""

    keeps_links: bool | None = None
    squared_graph_distances: bool | None = None
    widens_labels: bool | None = None
    """Labels are made 64-bit before they are counted in voxels."""
    batching: Literal["shuffle", "sequential", "custom"] = "shuffle"
    drop_last: bool = False
    depends_on_batch_size: bool = False
    """`batching` or `drop_last` is different for some other batch size."""
    val_mixed_in_train: bool = False
    test_mixed_in_val: bool = False
    casts_mask: bool = False
    """The user's code makes `is_val` boolean, so that SPT's selection by it works."""
    needs_raw_files: bool = True
    """SPT stops, or downloads, when a raw file is missing, even if its cloud exists."""


@dataclass(frozen=True)
class ReaderTrial:
    """What `read_single_raw_cloud` made of small copies of one tile."""

    codes_tried: int = 0
    """The label map is known from code 0 up to this, and for any other code that it names."""
    label_type: str | None = None
    position_scale: tuple[float, float, float] | None = None
    """What it multiplies X, Y and Z by, as when it converts feet."""
    keys: tuple[str, ...] = ()
    """All that it gives, such as "rgb" or "obj". Empty when it could not be tried."""


@dataclass(frozen=True)
class Sources:
    """A checksum of each file, folder listing and environment variable that the answers came from."""

    checkout: dict[str, str] = field(default_factory=dict)
    data_folder: dict[str, str] = field(default_factory=dict)
    elsewhere: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Lock:
    """The run that the user's SPT would start. `checkout` and `data_folder` start at the lock's own folder."""

    checkout: str
    python: str
    """Only ever printed, in the command that refreshes the lock."""
    data_folder: str
    hash: str | None
    xy_tiling: tuple[int, int] | None = None
    pc_tiling: int | None = None
    num_classes: int | None
    class_names: tuple[str, ...]
    stuff_classes: tuple[int, ...]
    label_map: dict[str, CodeOutcome] | None = None
    reader: ReaderTrial = ReaderTrial()
    gpu_bytes: int | None = None
    batches_per_epoch: int | None = None
    behaviour: Behaviour
    refusals: tuple[str, ...] = ()
    """The exceptions that SPT raised as it set up the run."""
    settings: dict[str, str]
    """The keys of the datamodule that the answers may depend on."""
    other_settings: tuple[str, ...]
    """Its other keys, which may change freely."""
    sources: Sources
    other_raw_files: tuple[str, ...] = ()
    """Files that SPT wants to find in raw/, although no cloud is made from them."""
    splits: dict[Split, tuple[ListedCloud, ...]]
    """What each dataloader reads, in order. A run that is inference alone has only "test"."""

    def labels(self) -> LabelMap | None:
        if self.label_map is None:
            return None
        ids = {code: _IDS[found] if isinstance(found, str) else found for code, found in self.label_map.items()}
        others = ids.pop(OTHER_CODES, None)
        return LabelMap({int(code): ids[code] for code in ids}, others, tried=range(self.reader.codes_tried))


@dataclass(frozen=True)
class InitResult:
    """What `init` wrote."""

    lock: Lock
    files: tuple[Path, ...]
    overrides: tuple[str, ...]
    kept_overrides: tuple[str, ...]
    """Those of them that came from the settings file, and not from this command."""
    next_command: tuple[str, ...]
