"""What this CPU's instructions mean for the tuned path. Only Linux tells; elsewhere none is assumed."""

import functools
from pathlib import Path


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 itself. Emulating it is slower than float32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_flags())


def rows_at_once() -> int:
    """The rows that XLA's matrix product holds in registers. Other counts round up to a multiple."""
    return 5 if "avx512f" in _flags() else 6


def columns_at_once() -> int:
    """The columns in one of its registers."""
    return 16 if "avx512f" in _flags() else 8


@functools.cache
def _flags() -> frozenset[str]:
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()
