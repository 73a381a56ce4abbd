"""Aspect buckets: the sizes that a job's pictures may have, and which of them each picture gets."""

import functools
import math
from collections.abc import Sequence

Size = tuple[int, int]
"""Height and width."""

_STEP, _LEAST_SIDE = 64, 256  # sd-scripts' defaults.
_SMALLEST_TIER = 64


@functools.cache
def automatic(area: int, *, with_smaller: bool) -> tuple[tuple[Size, ...], ...]:
    """sd-scripts' buckets for `area`. `with_smaller` adds a tier for each halving of the area."""
    is_usual = area >= _LEAST_SIDE**2
    tiers = [_within(area, _STEP, _LEAST_SIDE) if is_usual else _scaled_down(area)]
    while with_smaller and (area := area // 2) >= _SMALLEST_TIER**2:
        tiers.append(_scaled_down(area))
    return tuple(tiers)


def _scaled_down(area: int) -> tuple[Size, ...]:
    """The same rule for areas that sd-scripts' limits don't suit: sides from half the square's."""
    side = math.isqrt(area)
    step = 64 if side >= 512 else 32 if side >= 256 else 16
    return _within(area, step, max(step, side // 2 // step * step))


def _within(area: int, step: int, least: int) -> tuple[Size, ...]:
    """The square, and for each width the tallest height within the area, in both orientations."""
    side = math.isqrt(area) // step * step
    sizes = {(side, side)} if side else set()
    for width in range(least, area // least + 1, step):
        height = area // width // step * step
        sizes |= {(height, width), (width, height)}
    return tuple(sorted(sizes, key=lambda size: size[::-1]))


def choose(tiers: Sequence[Sequence[Size]], width: int, height: int, *, upscale: bool) -> Size | None:
    """The bucket whose aspect ratio is nearest. Without `upscale` the picture must cover it, or gets None."""

    def covered(sizes: Sequence[Size]) -> list[Size]:
        return [size for size in sizes if size[0] <= height and size[1] <= width]

    def nearest(sizes: Sequence[Size]) -> Size:
        rows, columns = min(sizes, key=lambda size: abs(width / height - size[1] / size[0]))
        alike = [size for size in sizes if size[0] * columns == size[1] * rows]
        return max(covered(alike), default=min(alike))

    if upscale:
        return nearest(tiers[0])
    fitting = covered([nearest(tier) for tier in tiers])
    if fitting:
        return fitting[0]
    fitting = covered([size for tier in tiers for size in tier])
    return nearest(fitting) if fitting else None
