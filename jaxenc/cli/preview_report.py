"""What `preview` found, in words."""

import math
from collections.abc import Iterator

from jaxenc.cli import display
from jaxenc.dataset.preview import Preview
from jaxenc.wording import byte_size

_CLEARLY_BETTER = 0.5  # dB. The wrong range costs `tiny` from 0.7 to 2.


def preview_lines(found: Preview, grid: str) -> Iterator[str]:
    model = found.tokenizer
    yield f"Model {model.name}: pixel range {model.pixel_range}, {model.precision} precision."
    yield f"First samples: {found.written} usable, {found.filtered} filtered, {len(found.skips)} skipped."
    yield "Fields:"
    for name, field in found.fields.items():
        kind = f"{field['dtype']} {field['shape']}" if field["type"] == "tensor" else field["type"]
        share = f" (in {field['count']} of {found.written})" if field["count"] != found.written else ""
        yield f"  {name}: {kind}{share}"
    for skip in found.skips[:5]:
        yield f"Skipped {skip.key}: {skip.reason}"
    for failure in found.failures:
        yield f"warning: {failure.input} can't be read to its end: {failure.failure}"
    quality = "lossless" if math.isinf(found.psnr) else f"{found.psnr:.1f} dB"
    yield f"PSNR: {quality} on {found.tried} pictures. {found.grid} shows each beside its reconstruction."
    if found.grid != grid:
        yield "It is there because a picture in this folder would be encoded with the rest."
    if found.other_psnr is not None and found.other_psnr > found.psnr + _CLEARLY_BETTER:
        other = "unit" if model.pixel_range == "signed" else "signed"
        yield (
            f"warning: --pixel_range={other} reconstructs clearly better ({found.other_psnr:.1f} dB). "
            "Keep this range only if the codes must match a model that was trained with it."
        )
    if found.codes_used:
        distinct, drawn = found.codes_used
        yield f"Codebook use: {distinct:,} of {model.codebook_size:,} codes, in {drawn:,} tokens."
    if found.agreement is not None and math.isnan(found.agreement):
        yield f"Precision: only {model.precision} gives finite values for this model."
    elif found.agreement is not None and model.kind == "vq":
        yield f"Precision: fast and exact agree on {found.agreement:.2%} of codes."
    elif found.agreement is not None:
        yield f"Precision: fast and exact moments agree to a relative error of {found.agreement:.1e}."
    yield from _estimates(found)


def _estimates(found: Preview) -> Iterator[str]:
    rate = min(found.input_rate, found.device_rate or found.input_rate)
    device = f", device {display.rate(found.device_rate)}" if found.device_rate else ""
    limit = "input" if rate == found.input_rate else "device"
    yield f"Speed on this machine: input {display.rate(found.input_rate)}{device}. The {limit} limits it."
    inputs = found.inputs or 1_000_000
    whole = f"the whole job, about {inputs:,} inputs" if found.inputs else "each million inputs"
    seconds, size = inputs * found.images_an_input / rate, found.size(inputs)
    yield f"Estimated time and size of {whole}: {display.duration(seconds)}, {byte_size(size)}."
