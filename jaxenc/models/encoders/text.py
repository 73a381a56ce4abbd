"""A text model as an `Encoder`: captions to embeddings."""

import dataclasses
import hashlib
import json
import math
import os
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxenc.errors import RequestError
from jaxenc.models import sharding
from jaxenc.models.backend import device_memory, resolve_precision
from jaxenc.models.encoders.protocol import Encoder, ItemType, Step
from jaxenc.models.families.protocol import Precision
from jaxenc.models.loading.files import Files, Folder
from jaxenc.models.loading.resolve import find_files
from jaxenc.models.precision import arithmetic, uses_bfloat16
from jaxenc.models.steps import fits_in
from jaxenc.models.text.captions import PrepareCaption
from jaxenc.models.text.files import find_text_model
from jaxenc.models.text.language import LanguageModel, describe_language_model
from jaxenc.models.text.layers import as_bits
from jaxenc.models.text.model import TextModel, describe_model
from jaxenc.models.text.settings import TextSettings
from jaxenc.models.text.weights import load_weights, outline, sharded, weights_files
from jaxenc.storage.redaction import bare_address
from jaxenc.wording import byte_size

_TOKENS_PER_STEP = 4096
_RESULT_VALUES_PER_STEP = 1 << 27
"""For one device. The host holds a few steps' results from all of them."""
_CPU_STEP_FLOPS = 2e11
"""A few seconds of one core."""
_MOST_OF_A_CHIP = 2 / 3
"""Weights that take more are sharded, to leave room for the steps' activations."""


def load_text_encoder(
    settings: TextSettings, *, precision: str, store_dtype: str | None, weights: bool = True
) -> "TextEncoder":
    """`precision` is `auto`, `exact`, `balanced` or `fast`.

    Without `weights`, only configs and tokenizers are fetched, and a step's `params` are
    `jax.ShapeDtypeStruct`s: enough to compile it.
    """
    assert settings.text_model is not None
    model = _describe(*find_files(settings.text_model), settings)
    dtype = store_dtype or model.default_dtype
    return TextEncoder(model, settings, resolve_precision(precision), dtype, weights)


def _describe(files: Files, path: str, settings: TextSettings) -> TextModel | LanguageModel:
    found = find_text_model(files, path, [find_files(each) for each in settings.text_weights])
    return (describe_language_model if found.pipeline.prompt else describe_model)(found, settings)


def files_to_ship(settings: TextSettings) -> tuple[str, dict[str, Path]] | None:
    """For a model on this machine: its path within a copy, and the copy's files by their paths in it.

    Those are the files that loading it reads, but for --text_weights. None for a remote model.
    """
    if settings.text_model is None or not os.path.lexists(os.path.expanduser(settings.text_model)):
        return None
    files, path = find_files(settings.text_model)
    read = []

    def fetch(name: str) -> Path:
        read.append(name)
        return files.fetch(name)

    for each, architecture in _describe(dataclasses.replace(files, fetch=fetch), path, settings).parts:
        for name in () if settings.text_weights else weights_files(architecture.network(), each):
            each.folder.fetch(name)
    root = os.path.commonpath([os.path.dirname(name) for name in read])
    return os.path.relpath(path, root), {os.path.relpath(name, root): Path(name) for name in read}


class TextEncoder(Encoder):
    reads_pictures, items_repeat, runs_on_device = False, True, True

    def __init__(
        self,
        model: TextModel | LanguageModel,
        settings: TextSettings,
        precision: Precision,
        store_dtype: str,
        weights: bool,
    ) -> None:
        self._model, self._precision, self._dtype = model, precision, store_dtype
        self._steps: dict[str, Step] = {}
        self._architectures = [architecture for _, architecture in model.parts]
        pipeline, path = model.pipeline, os.path.expanduser(settings.text_model or "")
        self.name = bare_address(settings.text_model or "")
        # Padding costs a CPU little, and compiling a shape costs it as much as a hundred captions.
        length_ratio = 4 if weights and jax.default_backend() == "cpu" else 2
        task = model.task(settings.text_field, store_dtype, length_ratio)
        self.prepare = PrepareCaption(field=settings.text_field, task=task)
        empty = task("", [])
        self.constants = [empty]
        self.expected_items = [ItemType(empty.items[0].shape, "int32")]

        loaded = [
            load_weights(files, each, precision) if weights else (outline(each.network(), precision), "")
            for files, each in model.parts
        ]
        self._whole_networks = self._networks = [network for network, _ in loaded]
        self.weight_bytes, weights_hash = sharding.bytes_on_a_device(self._networks), None
        if weights:
            hashed = model.hashed([digest for _, digest in loaded])
            weights_hash = hashlib.sha256(json.dumps(hashed).encode()).hexdigest()

        self.identity = {
            "text_model": weights_hash,
            "text_field": settings.text_field,
            **model.identity(),
            "text_precision": precision,
            "text_dtype": store_dtype,
        }
        padding = {
            "length": model.padded_length,
            "pads_with_zeros": model.drops_padding or model.stored_length < model.padded_length,
            "needs_mask": pipeline.padding == "masked",
        }
        unpadded = {"length": None, "pads_with_zeros": False, "needs_mask": False}
        first = model.parts[0][0].folder
        root = Folder(first.files, posixpath.dirname(first.path))
        index = {} if pipeline.is_bare else root.read_json("model_index.json")
        self.description = {
            "text_model": {
                "name": os.path.abspath(path) if os.path.exists(path) else self.name,
                "pipeline": None if pipeline.is_bare else pipeline.name,
                "class": index.get("_class_name"),
                "has_image_encoder": index.get("image_encoder") not in (None, [None, None]),
                "widths": [architecture.width for architecture in self._architectures],
                "weights_hash": weights_hash,
                "precision": precision,
                "text_field": settings.text_field,
                "layer": settings.text_layer,
                "fields": {
                    name: padding if len(spec.shape) > 1 else unpadded for name, spec in empty.outputs
                },
            }
        }
        tokens = f"up to {model.stored_length}" if model.drops_padding else model.stored_length
        self.summary = (
            f"Text model {self.name} ({pipeline.name}): {tokens} tokens of {model.width} {store_dtype} "
            f"values for each {settings.text_field}, {precision} precision"
        )
        if store_dtype == "float16":
            self.overflow_reason = "the text embedding doesn't fit in float16; try --store_dtype=float32"
        else:
            self.overflow_reason = "the text model gave non-finite values"
        if weights:
            self.fit_to(jax.local_devices())

    def fit_to(self, devices: Sequence[Any]) -> None:
        """Shards the weights over a host's `devices`, if they are too large for one."""
        memory, whole = device_memory(devices[0]), self._whole_networks
        if not memory or sharding.bytes_on_a_device(whole) <= _MOST_OF_A_CHIP * memory:
            return
        # The networks of a step share one mesh, so each must split over the same number of devices.
        group = math.gcd(*(sharding.group_size(sharded(network, len(devices))) for network in whole))
        self._networks, self._steps = [sharded(network, group) for network in whole], {}
        self.weight_bytes = sharding.bytes_on_a_device(self._networks)
        if group > 1:
            self.summary += f", sharded over {group} chips"
        self._require_room(devices[0], 0)

    def step(self, item: ItemType, platform: str) -> Step:
        if platform not in self._steps:
            narrow = uses_bfloat16(self._precision, platform, is_tuned=True)
            model, stored_dtype = self._model, self._dtype

            def step(networks: Any, items: jax.Array) -> tuple[tuple[Any, ...], Any]:
                with arithmetic(self._precision, platform):
                    dtype = jnp.bfloat16 if narrow else jnp.float32
                    outputs = model.embed(
                        networks, items, dtype, packed=platform == "cpu" and model.is_packed
                    )
                stored = tuple(output.astype(stored_dtype) for output in outputs)
                return stored, jnp.stack([fits_in(stored_dtype, x) for x in outputs]).all(axis=0)

            self._steps[platform] = Step(
                step, as_bits(self._networks) if platform == "cpu" else self._networks
            )
        return self._steps[platform]

    def batch_size(self, item: ItemType, device: Any, reserved_bytes: int) -> int:
        if device.platform == "cpu":
            return self._cpu_batch_size(item)
        self._require_room(device, reserved_bytes)
        # Half of what is free is left for the other encoders' steps.
        free = (device_memory(device) or 16 << 30) - self.weight_bytes - reserved_bytes
        fitting = min(free // 2 // self._item_bytes(item), self._most_results(item))
        return 1 << max(1, min(_TOKENS_PER_STEP // self._longest(item), fitting)).bit_length() - 1

    def _require_room(self, device: Any, reserved_bytes: int) -> None:
        if (memory := device_memory(device)) and self.weight_bytes + reserved_bytes > memory:
            others = f" and the other models {byte_size(reserved_bytes)}" if reserved_bytes else ""
            remedy = "Try --precision=fast, or" if self._precision != "fast" else "Try"
            raise RequestError(
                f"{self.name} takes {byte_size(self.weight_bytes)} of each chip{others}, but a "
                f"{device.device_kind} has {byte_size(memory)}. {remedy} a host with more or larger chips."
            )

    def working_bytes(self, item: ItemType) -> int:
        layer = max(architecture.layer_weights for architecture in self._architectures)
        return 4 * layer + self._cpu_batch_size(item) * self._item_bytes(item)

    def _cpu_batch_size(self, item: ItemType) -> int:
        """A batch only spreads the cost of reading the weights, so a large model's is small."""
        if not self._model.is_packed:
            # XLA's CPU kernels round the last tokens of a batch otherwise than the rest. `PackedTokens` has
            # whole blocks only, but here a caption's bytes would depend on its place.
            return 1
        flops = 2 * sum(each.layer_weights * each.layers for each in self._architectures)
        tokens = max(512, min(_TOKENS_PER_STEP, int(_CPU_STEP_FLOPS / flops)))
        return max(1, min(tokens // self._longest(item), self._most_results(item)))

    def _longest(self, item: ItemType) -> int:
        return min(item.shape[0], self._model.longest)

    def _result_values(self, item: ItemType) -> int:
        model = self._model
        return model.width * (self._longest(item) if model.drops_padding else model.stored_length)

    def _most_results(self, item: ItemType) -> int:
        return _RESULT_VALUES_PER_STEP // self._result_values(item)

    def _item_bytes(self, item: ItemType) -> int:
        """A layer's activations, or the result in float32 while it is put in order."""
        layers = (each.activation_bytes(self._longest(item)) for each in self._architectures)
        return max(*layers, 16 * self._result_values(item))
