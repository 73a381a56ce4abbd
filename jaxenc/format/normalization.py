"""From stored KL moments to the latents that a trainer wants.

Everything here takes NumPy or JAX arrays and returns the same kind. It doesn't import JAX.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxenc.errors import RequestError

Array = Any
"""Of NumPy or JAX."""


LOG_VARIANCE_RANGE = (-30, 20)


def mean_and_deviation(moments: Array) -> tuple[Array, Array]:
    """Moments `[..., 2c]` of any float type -> two float32 `[..., c]`."""
    xp = moments.__array_namespace__()
    mean, log_variance = xp.split(moments.astype(np.float32), 2, axis=-1)
    return mean, xp.exp(0.5 * xp.clip(log_variance, *LOG_VARIANCE_RANGE))


def sample(moments: Array, noise: Array) -> Array:
    """Moments `[..., 2c]` of any float type and standard normal noise `[..., c]` -> float32 `z`."""
    mean, deviation = mean_and_deviation(moments)
    return mean + deviation * noise


@dataclasses.dataclass(frozen=True)
class Statistics:
    """Latents are used as `(z - mean) * scale / std`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    """One value a channel. With a patch, one for each (channel, row, column) of it, in that order."""
    scale: float = 1.0
    patch: tuple[int, int] = (1, 1)

    @property
    def channels(self) -> int:
        return len(self.mean) // (self.patch[0] * self.patch[1])

    def spread(self, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
        """Values in the order of `mean`, laid out to broadcast against latents of this shape."""
        by_place = np.asarray(values, np.float32).reshape(-1, *self.patch).transpose(1, 2, 0)
        if self.patch == (1, 1):
            return by_place[0, 0]
        if len(shape) < 3:
            raise RequestError(
                f"This model's latents are normalised by their place in a {self.patch[0]}x{self.patch[1]}"
                f" patch, so they must be [..., h, w, c], not {list(shape)}."
            )
        return by_place[np.arange(shape[-3]) % self.patch[0]][:, np.arange(shape[-2]) % self.patch[1]]


@dataclasses.dataclass(frozen=True)
class Normalization:
    """`(z - shift) * scale`. Without a `scale`, the statistics give it, and the shift too if that is None."""

    scale: Any = None
    shift: Any = None
    statistics: Statistics | None = None

    @classmethod
    def of(cls, model: Mapping[str, Any]) -> Self:
        """From a manifest's `model` entry."""
        statistics = None
        if model.get("latents_mean") is not None:
            statistics = Statistics(
                tuple(model["latents_mean"]),
                tuple(model["latents_std"]),
                model.get("latents_scale", 1.0),
                tuple(model.get("latents_patch", (1, 1))),
            )
        return cls(model.get("scale"), model.get("shift"), statistics)

    def to_entries(self) -> dict[str, Any]:
        """For a manifest's `model` entry.

        `scale` stays null beside statistics, so that a reader which doesn't know them asks for a scale.
        """
        entries = {"scale": self.scale, "shift": self.shift}
        if statistics := self.statistics:
            entries |= {
                "latents_mean": list(statistics.mean),
                "latents_std": list(statistics.std),
                "latents_scale": statistics.scale,
                "latents_patch": list(statistics.patch),
            }
        return entries

    @property
    def is_known(self) -> bool:
        """If not, a caller must be asked for a scale before `apply` or `undo`."""
        return self.scale is not None or self.statistics is not None

    def replaced(self, scale: ArrayLike | None, shift: ArrayLike | None) -> Self:
        """With a caller's own values, where they aren't None. A scale turns the statistics off."""
        return dataclasses.replace(
            self, scale=self.scale if scale is None else scale, shift=self.shift if shift is None else shift
        )

    def apply(self, latents: Array) -> Array:
        """Takes float32 `z`, `[..., h, w, c]`. Only statistics with a patch need `h` and `w`."""
        scale, shift = self._broadcast(latents)
        return (latents - shift) * scale

    def undo(self, latents: Array) -> Array:
        scale, shift = self._broadcast(latents)
        return latents / scale + shift

    def _broadcast(self, latents: Array) -> tuple[Array, Array]:
        scale, shift, statistics = self.scale, self.shift, self.statistics
        if scale is None:
            assert statistics is not None
            scale = statistics.spread(statistics.scale / np.array(statistics.std), latents.shape)
            if shift is None:
                shift = statistics.spread(statistics.mean, latents.shape)
        xp = latents.__array_namespace__()
        return (
            xp.broadcast_to(xp.asarray(scale, np.float32), latents.shape),
            xp.broadcast_to(xp.asarray(0.0 if shift is None else shift, np.float32), latents.shape),
        )
