"""The transforms that change colours."""

from __future__ import annotations

from collections.abc import Callable

from lidaraudit.spt.transforms.base import Transform, listed, positive, takes
from lidaraudit.spt.transforms.lazy import tensors, torch

_CONTRAST = takes(p=0.2, blend=None, x_idx=None)
_DROP = takes(p=0.2, x_idx=None)
_NORMALIZE = takes(mean=[0.5136457, 0.49523646, 0.44921124], std=[0.18308958, 0.18415008, 0.19252081], x_idx=None)


class _Colour(Transform):
    """A transform of the colours."""

    printed_first = ("x_idx",)

    def recolour(
        self, batch: tensors.TensorBatch, spaces: tuple[str, ...], change: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """Apply `change` to the colours. They are keys of their own or, with `x_idx`, three columns of `x`."""
        for level in self.loaded_levels(batch):
            if self["x_idx"] is None:
                for key in (prefix + space for space in spaces for prefix in ("", "mean_")):
                    if (colours := batch.get(level, key)) is not None:
                        batch.levels[level][key] = change(colours)
            elif (features := batch.get(level, "x")) is not None:
                columns = slice(self.integer("x_idx"), self.integer("x_idx") + 3)
                features[:, columns] = change(features[:, columns])


class ColorAutoContrast(_Colour):
    """`NAGColorAutoContrast` for a cloud of one level."""

    spt2 = spt3 = _CONTRAST


class NAGColorAutoContrast(_Colour):
    """Stretches each channel to its full range."""

    spt2 = spt3 = takes(**_CONTRAST, level="all")

    @property
    def stretches_keys(self) -> bool:
        """Whether it may run on the colour keys. It makes NaN of a channel that has one value throughout."""
        return bool(positive(self["p"])) and self["x_idx"] is None

    def apply(self, batch: tensors.TensorBatch) -> None:
        def stretched(colours: torch.Tensor) -> torch.Tensor:
            if not batch.toss(self.number("p")):
                return colours
            low, high = colours.amin(0).view(1, -1), colours.amax(0).view(1, -1)
            blend = batch.uniform(1) if self["blend"] is None else self.number("blend")
            full_range = (colours - low) / (high - low)  # NaN in a constant channel, as in SPT
            return (1 - blend) * colours + blend * full_range

        self.recolour(batch, ("rgb",), stretched)


class ColorDrop(_Colour):
    """`NAGColorDrop` for a cloud of one level."""

    spt2 = spt3 = _DROP


class NAGColorDrop(_Colour):
    """Sets all colours to zero."""

    spt2 = spt3 = takes(**_DROP, level="all")

    def apply(self, batch: tensors.TensorBatch) -> None:
        chance = self.number("p")
        self.recolour(batch, ("rgb", "lab", "hsv"), lambda colours: colours * 0 if batch.toss(chance) else colours)


class ColorNormalize(_Colour):
    """`NAGColorNormalize` for a cloud of one level."""

    spt2 = spt3 = _NORMALIZE


class NAGColorNormalize(_Colour):
    """Subtracts a mean from each channel, and divides by a deviation."""

    spt2 = spt3 = takes(**_NORMALIZE, level="all")

    def apply(self, batch: tensors.TensorBatch) -> None:
        if not all(isinstance(each, int | float) for each in listed(self["mean"])):
            raise self.wrong("mean", "a list of numbers")
        if not isinstance(self["std"], list) or not all(isinstance(x, int | float) and x > 0 for x in self["std"]):
            raise self.wrong("std", "a list of numbers above 0")
        mean, spread = (torch.tensor([listed(self[name])], device=batch.device) for name in ("mean", "std"))
        self.recolour(batch, ("rgb",), lambda colours: (colours - mean) / spread)
