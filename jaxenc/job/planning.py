"""Makes a plan."""

import os
from collections.abc import Callable
from typing import Any

from jaxenc.job.plan import Plan
from jaxenc.job.settings import Encoding, Job
from jaxenc.job.survey import survey
from jaxenc.models.tokenizer import Tokenizer
from jaxenc.pipeline.input_settings import InputSettings
from jaxenc.sources.base import Input
from jaxenc.transforms import layout
from jaxenc.transforms.prepare import Codes


def make_plan(
    reading: InputSettings,
    inputs: list[Input],
    encoding: Encoding | None,
    tokenizer: Tokenizer | None,
    log: Callable[[str], None],
) -> Plan:
    found = survey(reading, inputs, encoding.fields if encoding else None, log)
    model = _describe_model(encoding, tokenizer, found.layout) if encoding and tokenizer else None
    names = [(input.name, input.format) for input in inputs]
    return Plan(Job.of(reading, encoding, tokenizer), model, names, found.units, found.layout, found.classes)


def codes_of(tokenizer: Tokenizer, height: int, width: int) -> Codes:
    """Codes are stored in the smallest unsigned type that holds them."""
    grid = (height // tokenizer.stride, width // tokenizer.stride)
    if tokenizer.autoencoder is None:
        return Codes("codes", "uint8", (*grid, 3))
    if tokenizer.codebook_size is None:
        return Codes("moments", "float32", (*grid, 2 * tokenizer.autoencoder.architecture.embed_dim))
    bits = next(bits for bits in (8, 16, 32) if tokenizer.codebook_size <= 2**bits)
    return Codes("codes", f"uint{bits}", grid)


def _describe_model(encoding: Encoding, tokenizer: Tokenizer, found: layout.Layout) -> dict[str, Any]:
    codes = codes_of(tokenizer, *encoding.geometry.size)
    is_path = tokenizer.name not in ("tiny", "pixels") and os.path.exists(tokenizer.name)
    shown = ("kind", "weights_hash", "pixel_range", "precision", "stride", "codebook_size", "scale", "shift")
    return {
        "name": os.path.abspath(tokenizer.name) if is_path else tokenizer.name,
        "config": encoding.model_config and os.path.abspath(encoding.model_config),
        **{name: getattr(tokenizer, name) for name in shown},
        "frame_shape": list(codes.shape),
        "view_shape": list(encoding.geometry.view_shape),
    }
