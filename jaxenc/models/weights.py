"""Between an `Autoencoder` and its weights as files hold them: taming's names, torch's layouts."""

import dataclasses
import hashlib
import json
import types
from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np
from flax import nnx

from jaxenc.errors import RequestError
from jaxenc.models.architecture import Architecture
from jaxenc.models.autoencoder import Autoencoder
from jaxenc.models.checkpoints.names import some
from jaxenc.models.checkpoints.reader import Checkpoint

_FIRST_FIELDS = (
    "stem_width", "widths", "res_blocks", "attention_levels", "mid_attention", "z_channels", "embed_dim",
    "quantizer", "codebook_size", "normalized_codebook", "quant_conv", "post_quant_conv", "norm_groups",
)  # fmt: skip


def outline(architecture: Architecture) -> tuple[nnx.GraphDef[Autoencoder], Any]:
    """A model's structure, and its parameters as shapes alone. `nnx.merge` joins the first to real ones."""

    def build() -> Autoencoder:
        # No value is drawn, so one key serves. Tracing the counter of `nnx.Rngs` would triple the time.
        key = jax.random.key(0)
        return Autoencoder(architecture, rngs=cast(nnx.Rngs, types.SimpleNamespace(params=lambda: key)))

    return nnx.split(nnx.eval_shape(build))


def build_autoencoder(checkpoint: Checkpoint) -> Autoencoder:
    """Strict: every parameter gets a weight of its shape, and every weight a parameter."""
    graph, state = outline(checkpoint.architecture)
    leaves, tree = jax.tree.flatten_with_path(state)
    shapes = {_name(path): _torch_shape(leaf.shape) for path, leaf in leaves}
    weights, theirs = checkpoint.weights, checkpoint.naming.from_taming
    faults = {
        "missing": [theirs(name) for name in shapes if name not in weights],
        "misshapen": [
            f"{theirs(name)} is {weights[name].shape} and should be {shape}"
            for name, shape in shapes.items()
            if name in weights and weights[name].shape != shape
        ],
        "unexpected": [theirs(name) for name in weights if name not in shapes],
    }
    if report := "; ".join(f"{kind} weights: {some(names)}" for kind, names in faults.items() if names):
        raise RequestError(f"{checkpoint.label}: {report}.")
    arrays = [
        np.ascontiguousarray(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w)
        for w in map(weights.__getitem__, shapes)
    ]
    return nnx.merge(graph, jax.tree.unflatten(tree, jax.device_put(arrays)))


def export_weights(model: Autoencoder) -> dict[str, np.ndarray]:
    """The inverse of `build_autoencoder`."""
    weights = {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(nnx.state(model))}
    return {
        name: np.ascontiguousarray(w.transpose(3, 2, 0, 1) if w.ndim == 4 else w)
        for name, w in weights.items()
    }


def hash_weights(architecture: Architecture, weights: Mapping[str, np.ndarray]) -> str:
    """A SHA-256 that is the same for the same model in any file format.

    Datasets store it, so it must never change. A field that `Architecture` gains later counts only
    when it differs from its default, which must therefore mean what earlier releases did.
    """
    settings = {
        field.name: getattr(architecture, field.name)
        for field in dataclasses.fields(architecture)
        if field.name in _FIRST_FIELDS or getattr(architecture, field.name) != field.default
    }
    shapes = {name: weight.shape for name, weight in weights.items()}
    digest = hashlib.sha256(json.dumps([settings, shapes], sort_keys=True).encode())
    for name in sorted(weights):
        digest.update(np.ascontiguousarray(weights[name], "<f4").data)
    return digest.hexdigest()


def _name(path: tuple[Any, ...]) -> str:
    *scope, leaf = [str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey)]
    return ".".join([*scope, "bias" if leaf == "bias" else "weight"])


def _torch_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[3], shape[2], shape[0], shape[1]) if len(shape) == 4 else shape
