"""Between an autoencoder and its weights as files hold them: its family's names, torch's layouts."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxenc.models.families.protocol import Architecture, Autoencoder, steps_of
from jaxenc.models.layers import ShapesOnly
from jaxenc.models.loading.checkpoints.checkpoint import Checkpoint
from jaxenc.models.loading.checkpoints.names import refuse_misfits


def outline(architecture: Architecture) -> tuple[nnx.GraphDef[Any], Any]:
    """A model's structure, and its parameters as shapes alone. `nnx.merge` joins the first to real ones."""
    build = steps_of(architecture).Autoencoder
    return nnx.split(nnx.eval_shape(lambda: build(architecture, rngs=ShapesOnly())))


def build_autoencoder(checkpoint: Checkpoint) -> Autoencoder:
    """Strict: every parameter gets a weight of its shape, and every weight a parameter.

    Kernels stay on the host, as views of the checkpoint's arrays. A step rearranges those that it uses.
    """
    graph, state = outline(checkpoint.architecture)
    leaves, tree = jax.tree.flatten_with_path(state)
    shapes = {_name(path): _torch_shape(leaf.shape) for path, leaf in leaves}
    weights, theirs = checkpoint.weights, checkpoint.naming.to_theirs
    refuse_misfits(
        checkpoint.label,
        missing=[theirs(name) for name in shapes if name not in weights],
        misshapen=[
            f"{theirs(name)} is {weights[name].shape} and should be {shape}"
            for name, shape in shapes.items()
            if name in weights and weights[name].shape != shape
        ],
        unexpected=[theirs(name) for name in weights if name not in shapes],
    )
    on_device = jax.device_put({name: weight for name, weight in weights.items() if weight.ndim < 4})
    arrays = [on_device[name] if name in on_device else _from_torch_layout(weights[name]) for name in shapes]
    return nnx.merge(graph, jax.tree.unflatten(tree, arrays))


def export_weights(model: Autoencoder) -> dict[str, np.ndarray]:
    """The inverse of `build_autoencoder`."""
    weights = {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(nnx.state(model))}
    return {name: np.ascontiguousarray(w.transpose(_torch_axes(w.ndim))) for name, w in weights.items()}


def _name(path: tuple[Any, ...]) -> str:
    *scope, leaf = [str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey)]
    return ".".join([*scope, leaf if leaf in ("bias", "gamma") else "weight"])


def _torch_axes(rank: int) -> tuple[int, ...]:
    """Our kernels are `[..., in, out]`, and torch's `[out, in, ...]`."""
    return (rank - 1, rank - 2, *range(rank - 2)) if rank >= 4 else tuple(range(rank))


def _torch_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(shape[axis] for axis in _torch_axes(len(shape)))


def _from_torch_layout(weight: np.ndarray) -> np.ndarray:
    return weight.transpose(np.argsort(_torch_axes(weight.ndim)))
