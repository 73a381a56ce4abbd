"""Weights that are split over a group of devices, because one can't hold them.

Each device still has its own items. It gathers one layer at a time, and so computes what it would unsplit.
"""

import dataclasses
import math
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

AXIS = "weights"
"""The mesh's axis along a group."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sharded:
    """A stack of matrices `[layers, rows, columns]`, each of whose rows are dealt among `devices`."""

    value: Any
    devices: int = dataclasses.field(metadata={"static": True})


def _is_sharded(node: Any) -> bool:
    return isinstance(node, Sharded)


def group_size(params: Any) -> int:
    return max((x.devices for x in jax.tree.leaves(params, _is_sharded) if _is_sharded(x)), default=1)


def partition_specs(params: Any) -> Any:
    """One for each of the leaves."""

    def spec(node: Any) -> Any:
        return Sharded(P(None, AXIS), node.devices) if _is_sharded(node) else P()

    return jax.tree.map(spec, params, is_leaf=_is_sharded)


def gathered(layer: Any) -> Any:
    """One layer of a stack, with its matrices whole. For use inside a step."""

    def gather(node: Any) -> Any:
        return jax.lax.all_gather(node.value, AXIS, tiled=True) if _is_sharded(node) else node

    return jax.tree.map(gather, layer, is_leaf=_is_sharded)


def bytes_on_a_device(params: Any) -> int:
    parts = (x if _is_sharded(x) else Sharded(x, 1) for x in jax.tree.leaves(params, _is_sharded))
    return sum(math.prod(x.value.shape) * x.value.dtype.itemsize // x.devices for x in parts)
