"""Finds the label map of the user's reader, by giving it small copies of a real tile with each class code in turn.

Half of the points of a copy keep one code that the reader is known to accept. So a code that it leaves out can be told
from one on which it raises, although an empty tile would make most readers raise too.
"""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lidaraudit.formats.samples import USUAL_CODES, TileSample
from lidaraudit.results.lock import CodeOutcome, ReaderTrial
from lidaraudit.settings.labels import OTHER_CODES
from lidaraudit.spt.process import READ_SECONDS, LiveDataset

_Result = dict[str, Any]


@dataclass(frozen=True)
class ReaderAnswers:
    """What the trials showed."""

    label_map: dict[str, CodeOutcome] | None = None
    """None when the labels do not follow from the class codes alone."""
    trial: ReaderTrial = field(default_factory=ReaderTrial)
    failed: bool = False
    """The reader raised on every copy."""


@dataclass(frozen=True)
class ReaderTrials:
    """Runs the user's reader on copies of one tile."""

    live: LiveDataset
    split: str
    tile: Path
    """Its path below the data folder. Each copy has it too, since a reader may look at the path."""
    num_classes: int | None
    scratch: Path

    def run(self, samples: Sequence[TileSample]) -> ReaderAnswers:
        for sample in samples:
            usual = [code for code, _ in Counter(sample.classes.tolist()).most_common()]
            half = len(sample.classes) // 2
            candidates = list(dict.fromkeys([*usual, 2, 1, 0]))
            real, *plain = self._read(sample, [sample.classes, *(np.full(half, code) for code in candidates)])
            for code, result in zip(candidates, plain, strict=True):
                if result.get("points"):
                    return self._answers(sample, np.full(half, code), result, real)
        return ReaderAnswers(failed=True)

    def _answers(self, sample: TileSample, known: np.ndarray, alone: _Result, real: _Result) -> ReaderAnswers:
        """`alone` is what the reader made of the `known` half, and `real` of the sample as it is."""
        scale, keys = _scale(sample.positions[: len(known)], alone), tuple(alone["keys"])
        if alone["type"] is None:  # For inference it may read no labels. For training they must be in another file.
            unread: dict[str, CodeOutcome] = {OTHER_CODES: "void"}
            return ReaderAnswers(unread if self.split == "test" else None, ReaderTrial(USUAL_CODES, None, scale, keys))
        codes = list(dict.fromkeys([*sample.codes, *sample.classes.tolist()]))
        results = self._read(sample, [np.concatenate([known, np.full(len(known), code)]) for code in codes])
        outcomes = {
            code: self._outcome(_counts(result) - _counts(alone), result)
            for code, result in zip(codes, results, strict=True)
        }
        expected = {outcomes[code] for code in sample.classes.tolist()} - {"dropped"}
        seen = {"raises"} if "error" in real else set(map(self._named, _counts(real)))
        # With one label for every code, the labels come from another field, which is constant in this sample.
        labels = set(outcomes.values()) - {"dropped", "raises"}
        follows_codes = None not in labels and len(labels) > 1 and seen <= expected
        return ReaderAnswers(
            _shortest(outcomes, sample.codes.stop) if follows_codes else None,
            ReaderTrial(sample.codes.stop, alone["type"], scale, keys),
        )

    def _outcome(self, added: Counter[float], result: _Result) -> CodeOutcome | None:
        """None when the points of one code got several labels."""
        if "error" in result:
            return "raises"
        return None if len(added) > 1 else self._named(*added) if added else "dropped"

    def _named(self, label: float) -> CodeOutcome:
        return int(label) if 0 <= label < (self.num_classes or np.inf) else "void"

    def _read(self, sample: TileSample, copies: Sequence[np.ndarray]) -> list[_Result]:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        paths = [folder / str(number) / self.tile for number in range(len(copies))]
        for path, classes in zip(paths, copies, strict=True):
            path.parent.mkdir(parents=True)
            sample.write(classes, path)
        doing = f"reading small copies of {self.tile}"
        reply = self.live.process.ask(doing, "dataset.sample", paths=paths, split=self.split, seconds=READ_SECONDS)
        return list(reply["results"])


def _counts(result: _Result) -> Counter[float]:
    return Counter(dict(result.get("labels", ())))


def _scale(positions: np.ndarray, result: _Result) -> tuple[float, float, float] | None:
    """None when the reader leaves points out. An axis along which the sample is flat takes the others' scale."""
    extent = np.ptp(positions, axis=0)
    if result["points"] != len(positions) or not extent.any() or not np.isfinite(result["extent"]).all():
        return None
    widest = int(extent.argmax())
    ratios = [
        result["extent"][axis if extent[axis] else widest] / (extent[axis] or extent[widest]) for axis in range(3)
    ]
    x, y, z = (float(f"{ratio:.4g}") for ratio in ratios)
    return x, y, z


def _shortest(outcomes: dict[int, Any], tried: int) -> dict[str, CodeOutcome]:
    """The map with its commonest outcome written once."""
    others = Counter(outcomes.values()).most_common(1)[0][0]
    own = {str(code): found for code, found in sorted(outcomes.items()) if found != others or code not in range(tried)}
    return {**own, OTHER_CODES: others}
