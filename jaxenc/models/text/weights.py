"""Fills a text encoder with its checkpoint's weights, strictly, holding little besides the result."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
import xxhash

from jaxenc.errors import RequestError
from jaxenc.models.aligned import aligned_empty
from jaxenc.models.loading.checkpoints import formats
from jaxenc.models.loading.checkpoints.names import refuse_misfits
from jaxenc.models.loading.files import errors_naming
from jaxenc.models.sharding import Sharded
from jaxenc.models.text.files import UNQUANTIZED, ComponentFiles, refuse_quantized
from jaxenc.models.text.protocol import StoredNetwork, TextArchitecture

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_TOKENIZERS = ("spiece_model", "tekken_model")
"""ComfyUI keeps these files among the weights."""
_BYTES_PER_OPENING = 1 << 27
"""safetensors maps its file, and every page read counts as this process's memory until it is closed."""
_VALUES_PER_BLOCK = 1 << 18


class _Place(NamedTuple):
    """Where one of a checkpoint's tensors goes."""

    name: str
    leaf: int
    layer: tuple[int, ...]
    """The index into a stack of layers. Empty outside one."""
    shape: tuple[int, ...]
    is_multiplied: bool
    """Other weights stay float32."""


def weights_files(network: StoredNetwork, files: ComponentFiles) -> list[str]:
    names = {name for place in _places(network) for name in network.stored_names(place.name)}
    unused = network.unused_weights
    return files.weights(lambda name: name not in names and name.startswith(unused))


def outline(network: StoredNetwork, precision: str) -> StoredNetwork:
    """The network with the shapes and types that a checkpoint would give it, and no weights.

    For `exact` that is a float32 one. Otherwise it has 16 bits, as the large published ones do.
    """
    leaves, tree = jax.tree.flatten(network)
    stored = np.dtype("float32" if precision == "exact" else ml_dtypes.bfloat16)
    for place in _places(network):
        dtype = _held_type(place, stored, precision)
        leaves[place.leaf] = jax.ShapeDtypeStruct(leaves[place.leaf].shape, dtype)
    return jax.tree.unflatten(tree, leaves)


def load_weights(
    files: ComponentFiles, architecture: TextArchitecture, precision: str
) -> tuple[StoredNetwork, str]:
    """The network with NumPy arrays as weights, and a hash that is the same in any file format or layout."""
    network, folder = architecture.network(), files.weights_folder
    paths = {(folder / name).label: folder.fetch(name) for name in weights_files(network, files)}
    stored: dict[str, str] = {}
    for label, path in paths.items():
        with errors_naming(label), formats.open_weights(path, formats.detect_format(path)) as weights:
            stored |= dict.fromkeys(weights, label)
    source = next(iter(paths)) if len(paths) == 1 else folder.label
    refuse_quantized(stored, source)
    config = (files.folder / "config.json").label
    places = _match(network, list(stored), f"{source}: the weights don't fit {config}")
    if files.named_weights:
        with errors_naming(source):
            architecture.refuse_lookalike(stored)
    shapes, tree = jax.tree.flatten(network)
    leaves: list[Any] = [None] * len(shapes)
    digests = {}
    for label, path in paths.items():
        # The largest tensor is held three times while it is read, so it goes before the rest take memory.
        names = sorted((n for n in places if stored[n] == label), key=lambda n: -np.prod(places[n].shape))
        with errors_naming(label):
            for name, tensor in _tensors(path, names):
                place = places[name]
                digests[place.name] = _check(name, tensor, place.shape)
                needed = _narrowest_type(tensor) if precision == "balanced" else tensor.dtype
                dtype, leaf = _held_type(place, needed, precision), leaves[place.leaf]
                if leaf is None:
                    leaves[place.leaf] = aligned_empty(shapes[place.leaf].shape, dtype)
                elif leaf.dtype not in (dtype, np.float32):  # The layers' types differ.
                    leaves[place.leaf] = aligned_empty(leaf.shape, np.float32)
                    with np.errstate(invalid="ignore"):  # Some layers are not yet filled.
                        leaves[place.leaf][...] = leaf
                leaves[place.leaf][place.layer] = tensor
                del tensor
    described = json.dumps([dataclasses.asdict(architecture), digests], sort_keys=True)
    return jax.tree.unflatten(tree, leaves), xxhash.xxh3_128_hexdigest(described.encode())


def sharded(network: StoredNetwork, devices: int) -> StoredNetwork:
    """With its layers' matrices split among `devices`, or as many of them as divide every matrix."""
    leaves, tree = jax.tree.flatten(network)
    rows = {place.leaf: place.shape[0] for place in _places(network) if place.layer and place.is_multiplied}
    if (group := math.gcd(devices, *rows.values())) == 1:
        return network
    return jax.tree.unflatten(tree, [Sharded(x, group) if n in rows else x for n, x in enumerate(leaves)])


def _places(network: StoredNetwork) -> Iterator[_Place]:
    for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(network)):
        dotted = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        before, stacked, after = dotted.partition(".each.")
        shape = leaf.shape[1:] if stacked else leaf.shape
        is_multiplied = len(shape) > 1 and not any(name in dotted for name in network.float32_weights)
        if stacked:
            for layer in range(leaf.shape[0]):
                yield _Place(f"{before}.{layer}.{after}", number, (layer,), shape, is_multiplied)
        else:
            yield _Place(dotted, number, (), shape, is_multiplied)


def _match(network: StoredNetwork, stored: list[str], context: str) -> dict[str, _Place]:
    """Each place by its name in the checkpoint. Of a tied weight's names, the encoder's own wins."""
    places, missing, known, present = {}, [], set(), set(stored)
    for place in _places(network):
        names = network.stored_names(place.name)
        known.update(names)
        if name := next((name for name in reversed(names) if name in present), None):
            places[name] = place
        else:
            missing.append(names[0])
    unused = (*network.unused_weights, *_TOKENIZERS)
    unexpected = [name for name in stored if name not in known and not name.startswith(unused)]
    refuse_misfits(context, missing=missing, unexpected=unexpected)
    return places


def _tensors(path: Path, names: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    remaining = names[::-1]
    while remaining:
        with formats.open_weights(path, formats.detect_format(path)) as weights:
            read = 0
            while remaining and read < _BYTES_PER_OPENING:
                name = remaining.pop()
                tensor = _read(name, weights[name])
                read += tensor.nbytes
                yield name, tensor
                del tensor


def _read(name: str, read: Callable[[], np.ndarray]) -> np.ndarray:
    try:
        return read()
    except (TypeError, AttributeError) as error:
        if "float8" not in str(error):
            raise
        raise _unsupported_type(name, "float8") from error


def _unsupported_type(name: str, dtype: str) -> RequestError:
    return RequestError(f"{name} is {dtype}, and quantized weights are not supported. {UNQUANTIZED}.")


def _check(name: str, tensor: np.ndarray, shape: tuple[int, ...]) -> str:
    """Returns the digest of its values as float32."""
    if tensor.dtype.name not in _FLOATS:
        raise _unsupported_type(name, tensor.dtype.name)
    if tensor.shape != shape:
        raise RequestError(f"{name} has the shape {tensor.shape}, and by config.json it should be {shape}.")
    digest, values = xxhash.xxh3_128(), tensor.reshape(-1)
    for start in range(0, len(values), _VALUES_PER_BLOCK):
        block = np.ascontiguousarray(values[start : start + _VALUES_PER_BLOCK], "<f4")
        if not np.isfinite(block).all():
            raise RequestError(f"{name} holds non-finite values (NaN or infinity).")
        digest.update(block.data)
    return digest.hexdigest()


def _narrowest_type(tensor: np.ndarray) -> np.dtype[Any]:
    """Some float32 checkpoints are bfloat16 ones widened, and fit a chip only as those."""
    if tensor.dtype == np.float32 and not np.bitwise_or.reduce(tensor.view(np.uint32), None) & 0xFFFF:
        return np.dtype(ml_dtypes.bfloat16)
    return tensor.dtype


def _held_type(place: _Place, stored: np.dtype[Any], precision: str) -> np.dtype[Any]:
    """Matrices stay as narrow as the file has them."""
    if not place.is_multiplied:
        return np.dtype("float32")
    if precision == "fast":
        return np.dtype(ml_dtypes.bfloat16)
    return stored if stored.itemsize == 2 else np.dtype("float32")
