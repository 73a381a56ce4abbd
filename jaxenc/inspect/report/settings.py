"""A report's last section: how the dataset was made, in words, beside the flags that said so."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxenc.dataset.fields import job_settings
from jaxenc.export.checks import PIXEL_RANGES
from jaxenc.format.specs import TIME, specs_of
from jaxenc.inspect import record_text
from jaxenc.inspect.report import page
from jaxenc.inspect.report.page import Markup, Section, tag

_MOST_INPUTS = 5
_VIDEO = ("frames", "frame_stride", "short_clips")
_NO_FLAGS = ("rules", "weights_hash", "text_model", "text_precision", "text_dtype", "text_layer", "rewrite")
"""The models' own tables, and the rewrite's, say what a reader needs of these."""
_DESCRIBED = {
    "model": "Model",
    "text_model": "Text model",
    "sources": "Made from other datasets",
}
_NAMES = {
    "input_split": "Split",
    "labels": "Labels come from",
    "where": "Samples are kept if",
    "limit": "Most inputs",
    "shard_size": "Inputs to a shard",
    "image_fields": "Encoded pictures",
    "mask_fields": "Masks and maps",
    "pixel_fields": "Pictures stored as pixels",
    "reference_fields": "Reference pictures",
    "download_max_bytes": "Most bytes of a download",
    "pixel_range": "Pixels given to the model",
    "text_field": "Field that is embedded",
    "text_length": "Most tokens of a caption",
    "resolution": "Height x width",
    "flip": "Mirrored at random",
    "reduced_decode": "JPEGs decoded at a reduced size",
    "no_upscale": "Pictures aren't enlarged",
    "record_geometry": "Sizes and crops are stored",
    "record_shard": "Each record names its input",
    "max_pixels": "Most pixels of a picture",
    "to_srgb": "Converted to sRGB",
    "frames": "Frames of a clip",
    "frame_stride": "Step between frames",
    "fps": "Frames a second",
    "input_fps": "The input's frames a second",
    "keep": "Kept fields",
    "drop": "Dropped fields",
    "rename": "Renamed fields",
    "json_keys": "JSON keys made into fields",
    "byt5_length": "ByT5 tokens",
    "store_dtype": "Floats are stored as",
    "weights_hash": "Hash of its weights",
    "stride": "Pixels to a position, along a side",
    "time_stride": "Frames to a latent frame",
    "frame_shape": "Shape of an encoded picture",
    "view_shape": "Views of each picture",
    "pads_with_zeros": "Padding isn't stored",
    "needs_mask": "Padding must be masked",
    "length": "Most tokens",
}
"""Any other name reads well enough with spaces for its underscores."""
_VALUES: dict[str, Mapping[str, str]] = {
    "pixel_range": PIXEL_RANGES,
    "kind": {"vq": "VQ tokenizer", "kl": "KL autoencoder", "pixels": "none: the pixels are stored"},
    "labels": {"folder": "the picture's folder", "shard": "the archive's name"},
    "crop": {"center": "the centre", "random": "at random", "adm": "the centre, as ADM and DiT crop"},
    "views": {"one": "one of each picture", "mirror": "each picture and its mirror"},
    "short_clips": {"skip": "are skipped", "keep": "are kept"},
}


def section(manifest: dict[str, Any]) -> Section:
    settings = job_settings(manifest)
    inputs = list(dict.fromkeys(shard["input"] for shard in manifest["shards"] if shard.get("input")))
    more = [f"and {len(inputs) - _MOST_INPUTS:,} more"] if len(inputs) > _MOST_INPUTS else []
    has_clips = manifest["model"] and any(TIME in spec.axes for spec in specs_of(manifest).values())
    hidden: tuple[str, ...] = (*_NO_FLAGS, *(() if has_clips else _VIDEO))
    if settings.get("crop") == "adm":  # It has filters of its own.
        hidden += ("resize_filter",)
    flags = {"input": "\n".join([*inputs[:_MOST_INPUTS], *more])}
    flags |= {name: value for name, value in settings.items() if name not in hidden}
    parts = [_flag_table(flags)]
    if rewrite := settings.get("rewrite"):
        parts += [_title("Then rewritten"), _flag_table({n: v for n, v in rewrite.items() if n != "rules"})]
    if reused := manifest.get("reused_fields"):
        parts += [
            _title("Fields that were reused"),
            page.table((n, _worded(n, v)) for n, v in reused.items()),
        ]
    job = {"command": "rewrite" if rewrite else (manifest["job"] or {}).get("command")}
    job |= {name: manifest.get(name) for name in ("fingerprint", "format_version")}
    described = {title: manifest.get(name) for name, title in _DESCRIBED.items()} | {"The job": job}
    for title, entry in described.items():
        if entry:
            entries = entry if isinstance(entry, list) else [entry]
            parts += [_title(title), *(page.table(row[1:] for row in _rows(one)) for one in entries)]
    if environments := manifest.get("environments"):
        parts += [
            _title("Made with"),
            *(page.table(it for it in one.items() if it[1]) for one in environments),
        ]
    return Section("Settings", parts)


def _title(text: str) -> Markup:
    return tag("p", tag("b", text))


def _flag_table(flags: Mapping[str, Any]) -> Markup:
    return page.table(
        ((words, value, f"--{name}") for name, words, value in _rows(flags)), ("Setting", "Value", "Flag")
    )


def _rows(entries: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Of those that are set: the name, the name in words, and the value in words."""
    for name, value in entries.items():
        if value is not False and value not in (None, "", [], {}):
            words = _NAMES.get(name) or name.replace("_", " ").capitalize()
            yield name, words, _worded(name, record_text.shareable(value))


def _worded(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        sides = ["any" if item is None else _worded(name, item) for item in value]
        return (" x " if name.endswith("_shape") else ", ").join(sides)
    if isinstance(value, dict) and name == "fields":  # Its keys are the user's names, which stay as they are.
        return "\n".join(f"{field}: {_worded('', facts)}" for field, facts in value.items())
    if isinstance(value, dict):
        return "; ".join(f"{words[:1].lower()}{words[1:]}: {shown}" for _, words, shown in _rows(value))
    if isinstance(value, int) and name != "seed":
        return f"{value:,}"
    return _VALUES.get(name, {}).get(value, str(value))
