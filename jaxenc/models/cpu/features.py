"""What this CPU's instructions mean for the tuned path. Only Linux tells; elsewhere none is assumed."""

import functools


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 itself. Emulating it is slower than float32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(instructions())


def rows_at_once() -> int:
    """The rows that XLA's matrix product holds in registers. Other counts round up to a multiple."""
    return 5 if "avx512f" in instructions() else 6


def columns_at_once() -> int:
    """The columns in one of its registers."""
    return 16 if "avx512f" in instructions() else 8


@functools.cache
def instructions() -> frozenset[str]:
    """The CPU's flags, as Linux names them on x86 or Arm."""
    try:
        with open("/proc/cpuinfo") as lines:
            listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return frozenset()
    return frozenset(listed.partition(":")[2].split())
