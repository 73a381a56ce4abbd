"""A text model as an `Encoder`: captions to embeddings."""

import dataclasses
import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxenc.errors import RequestError
from jaxenc.models.backend import device_memory, resolve_precision
from jaxenc.models.encoders.protocol import Encoder, ItemType, Step
from jaxenc.models.families.protocol import Precision
from jaxenc.models.loading.resolve import find_files
from jaxenc.models.precision import arithmetic, uses_bfloat16
from jaxenc.models.steps import fits_in
from jaxenc.models.text.captions import PrepareCaption
from jaxenc.models.text.files import find_text_model
from jaxenc.models.text.items import CaptionTask, EncoderInput
from jaxenc.models.text.model import TextModel, describe_model
from jaxenc.models.text.settings import TextSettings
from jaxenc.models.text.weights import load_weights, outline, weights_files
from jaxenc.storage.redaction import bare_address
from jaxenc.wording import byte_size

_TOKENS_PER_STEP = 4096
_CPU_STEP_FLOPS = 2e11
"""A few seconds of one core."""


def load_text_encoder(
    settings: TextSettings, *, precision: str, store_dtype: str | None, weights: bool = True
) -> Encoder:
    """`precision` is `auto`, `exact`, `balanced` or `fast`.

    Without `weights`, only configs and tokenizers are fetched, and a step's `params` are
    `jax.ShapeDtypeStruct`s: enough to compile it.
    """
    assert settings.text_model is not None
    model = describe_model(find_text_model(*find_files(settings.text_model)), settings)
    return TextEncoder(model, settings, resolve_precision(precision), store_dtype or "float16", weights)


def files_to_ship(settings: TextSettings) -> tuple[str, dict[str, Path]] | None:
    """For a model on this machine: its path within a copy, and the copy's files by their paths in it.

    Those are the files that loading it reads. None for a model on the Hub or in a bucket.
    """
    if settings.text_model is None or not os.path.lexists(os.path.expanduser(settings.text_model)):
        return None
    files, path = find_files(settings.text_model)
    read = []

    def fetch(name: str) -> Path:
        read.append(name)
        return files.fetch(name)

    model = describe_model(find_text_model(dataclasses.replace(files, fetch=fetch), path), settings)
    for each in model.components:
        for name in weights_files(each.architecture.network(), each.files):
            each.files.folder.fetch(name)
    root = os.path.commonpath([os.path.dirname(name) for name in read])
    return os.path.relpath(path, root), {os.path.relpath(name, root): Path(name) for name in read}


class TextEncoder(Encoder):
    reads_pictures, items_repeat, runs_on_device = False, True, True

    def __init__(
        self, model: TextModel, settings: TextSettings, precision: Precision, store_dtype: str, weights: bool
    ) -> None:
        self._model, self._precision, self._dtype = model, precision, store_dtype
        self._steps: dict[str, Step] = {}
        self._architectures = [each.architecture for each in model.components]
        pipeline, path = model.pipeline, os.path.expanduser(settings.text_model or "")
        self.name = bare_address(settings.text_model or "")
        task = CaptionTask(
            field=settings.text_field,
            cleaning=pipeline.cleaning,
            inputs=tuple(
                EncoderInput(each.name, each.tokenizer, each.length, each.architecture.vocab_size)
                for each in model.components
            ),
            drops_padding=model.drops_padding,
            # Padding costs a CPU little, and compiling a shape costs it as much as a hundred captions.
            length_ratio=4 if weights and jax.default_backend() == "cpu" else 2,
            dtype=store_dtype,
            embedding_shape=(model.stored_length, model.width),
            pooled_width=sum(each.pooled_width for each in model.components),
        )
        self.prepare = PrepareCaption(field=settings.text_field, task=task)
        empty = task("", [])
        self.constants = [empty]
        self.expected_items = [ItemType(empty.items[0].shape, "int32")]

        loaded = [
            load_weights(each.files, precision)
            if weights
            else (outline(each.architecture.network(), precision), "")
            for each in model.components
        ]
        self._networks = [network for network, _ in loaded]
        self.weight_bytes = sum(
            math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self._networks)
        )
        weights_hash = _hash(model, [digest for _, digest in loaded]) if weights else None

        self.identity = {
            "text_model": weights_hash,
            "text_field": settings.text_field,
            "text_length": [each.length for each in model.components] + [model.padded_length],
            "text_layer": [[each.depth, each.normed] for each in model.components],
            "text_precision": precision,
            "text_dtype": store_dtype,
        }
        padding = {
            "length": model.padded_length,
            "pads_with_zeros": model.drops_padding or model.stored_length < model.padded_length,
            "needs_mask": pipeline.padding == "masked",
        }
        unpadded = {"length": None, "pads_with_zeros": False, "needs_mask": False}
        self.description = {
            "text_model": {
                "name": os.path.abspath(path) if os.path.exists(path) else self.name,
                "pipeline": None if pipeline.is_bare else pipeline.name,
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

    def step(self, item: ItemType, platform: str) -> Step:
        if platform not in self._steps:
            narrow = uses_bfloat16(self._precision, platform, is_tuned=True)
            model, stored_dtype = self._model, self._dtype

            def step(networks: Any, items: jax.Array) -> tuple[tuple[Any, ...], Any]:
                with arithmetic(self._precision, platform):
                    dtype = jnp.bfloat16 if narrow else jnp.float32
                    outputs = model.embed(networks, items, dtype, packed=platform == "cpu")
                stored = tuple(output.astype(stored_dtype) for output in outputs)
                return stored, jnp.stack([fits_in(stored_dtype, x) for x in outputs]).all(axis=0)

            self._steps[platform] = Step(step, self._networks)
        return self._steps[platform]

    def batch_size(self, item: ItemType, device: Any, reserved_bytes: int) -> int:
        if device.platform == "cpu":
            return self._cpu_batch_size(item)
        memory = device_memory(device) or 16 << 30
        if device_memory(device) and self.weight_bytes + reserved_bytes > memory:
            remedy = "Try --precision=fast, or" if self._precision != "fast" else "Try"
            raise RequestError(
                f"{self.name} takes {byte_size(self.weight_bytes)} and the other models "
                f"{byte_size(reserved_bytes)}, but a {device.device_kind} has {byte_size(memory)}. "
                f"{remedy} a chip with more memory."
            )
        # Half of what is free is left for the other encoders' steps.
        fitting = (memory - self.weight_bytes - reserved_bytes) // 2 // self._item_bytes(item)
        return 1 << max(1, min(_TOKENS_PER_STEP // self._longest(item), fitting)).bit_length() - 1

    def working_bytes(self, item: ItemType) -> int:
        layer = max(architecture.layer_weights for architecture in self._architectures)
        return 4 * layer + self._cpu_batch_size(item) * self._item_bytes(item)

    def _cpu_batch_size(self, item: ItemType) -> int:
        """A batch only spreads the cost of reading the weights, so a large model's is small."""
        if not self._model.drops_padding:
            # XLA's CPU kernels round the last tokens of a batch otherwise than the rest. `PackedTokens` has
            # whole blocks only, but here a caption's bytes would depend on its place.
            return 1
        flops = 2 * sum(each.layer_weights * each.layers for each in self._architectures)
        return max(1, max(512, min(_TOKENS_PER_STEP, int(_CPU_STEP_FLOPS / flops))) // self._longest(item))

    def _longest(self, item: ItemType) -> int:
        return min(item.shape[0], max(each.length for each in self._model.components))

    def _item_bytes(self, item: ItemType) -> int:
        return max(each.activation_bytes(self._longest(item)) for each in self._architectures)


def _hash(model: TextModel, digests: list[str]) -> str:
    """Of the weights, the tokenizers and the pipeline's rules. Datasets store it, so it must never change."""
    described = []
    for each, digest in zip(model.components, digests, strict=True):
        tokenizer = each.tokenizer
        special_ids = [*tokenizer.start_ids, tokenizer.end_id, tokenizer.pad_id]
        described.append([digest, each.masked, tokenizer.definition, special_ids])
    return hashlib.sha256(json.dumps([model.pipeline.name, model.width, described]).encode()).hexdigest()
