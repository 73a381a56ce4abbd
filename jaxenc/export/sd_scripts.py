"""sd-scripts' cache: .npz files of latents and of text, each subset's metadata, and a TOML.

Each size is a dataset of its own in the TOML, with bucketing off. So sd-scripts computes no bucket that could
differ from the record's. The text pipeline says which trainer the files are for, or else the autoencoder.
"""

import collections
import functools
import io
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.export import cache_checks, cache_folder, sd_scripts_text
from jaxenc.export.cache_checks import FLUX1, SD, SD3, SDXL, STRIDE, Autoencoder
from jaxenc.export.cache_folder import Cached, Row
from jaxenc.export.export import Export, json_text
from jaxenc.export.rows import Rows
from jaxenc.export.sd_scripts_text import Arrays
from jaxenc.format import normalization
from jaxenc.wording import counted

is_whole = cache_folder.is_whole

_METADATA = "metadata.jsonl"
_SDXL_STEP = 32
_LINE_END = re.compile(r"\r\n?|\n")


class _Trainer(NamedTuple):
    script: str
    suffix: str
    autoencoder: Autoencoder
    text: Callable[[Export, Row], Arrays] | None = None
    """None for one that embeds its captions at each step."""
    text_suffix: str = ""
    layer: int = -2
    has_t5: bool = False
    """Such a trainer is a transformer, and packs its latents."""
    is_scaled: bool = False


_TRAINERS = {
    "SD 1.x and 2.x": _Trainer("train_network.py", "sd", SD),
    "SDXL": _Trainer("sdxl_train_network.py", "sdxl", SDXL, sd_scripts_text.sdxl, "te_outputs"),
    "SD3": _Trainer("sd3_train_network.py", "sd3", SD3, sd_scripts_text.sd3, "sd3_te", has_t5=True),
    "FLUX.1": _Trainer(
        "flux_train_network.py",
        "flux",
        FLUX1,
        sd_scripts_text.flux,
        "flux_te",
        -1,
        has_t5=True,
        is_scaled=True,
    ),
}


def _trainer(export: Export) -> _Trainer:
    if text := export.manifest.get("text_model"):
        if text["pipeline"] in _TRAINERS:
            return _TRAINERS[text["pipeline"]]
        found = f"its text embeddings are from {text['pipeline'] or 'a bare encoder'}"
    else:
        for trainer in _TRAINERS.values():
            if export.model["kind"] == "kl" and cache_checks.is_scaled_as(export, trainer.autoencoder):
                return trainer._replace(text=None)
        found = "it has neither the text embeddings nor the autoencoder's scale of one of them"
    raise RequestError(
        f"--format=sd-scripts needs a dataset for SD, SDXL, SD3 or FLUX.1, and {found}; "
        "encode with that pipeline as --model and --text_model"
    )


def _name(trainer: _Trainer) -> str:
    return f"sd-scripts' {trainer.script}"


def _pictures(export: Export, trainer: _Trainer) -> cache_checks.Pictures:
    return cache_checks.pictures(export, _name(trainer), controls=range(1), takes_clips=False)


def _alpha(export: Export) -> str | None:
    return next((name for name, spec in export.specs.items() if spec.role == "alpha"), None)


def check(export: Export) -> Iterator[str]:
    trainer = _trainer(export)
    yield from cache_checks.autoencoder(export, _name(trainer), trainer.autoencoder)
    found = _pictures(export, trainer)
    if trainer.has_t5:
        cache_checks.require_multiples(export, _name(trainer), found, 2 * export.model["stride"])
    if export.views > 2:
        raise RequestError(
            f"sd-scripts holds a picture and its mirror, and the dataset has {export.views} views; "
            "export with --row_per_view, or encode with --views=mirror"
        )
    if trainer.suffix == "sdxl" and ("original_size" not in export.specs or export.absent("original_size")):
        raise RequestError(
            "SDXL is conditioned on each picture's original_size, which the dataset lacks; "
            "encode with --buckets=auto or --record_geometry"
        )
    if trainer.suffix == "sdxl" and trainer.text and len(sd_scripts_text.widths(export)) == 1:
        raise RequestError(
            "sd-scripts needs both CLIPs' states; give SDXL's base as --text_model, not its refiner"
        )
    used = [*found.targets, *filter(None, [_alpha(export)])]
    if alpha := _alpha(export):
        cache_checks.require_everywhere(export, _name(trainer), alpha, "encode them all with --alpha_mask")
    if trainer.text:
        used += cache_checks.text_fields(export, _name(trainer), is_pooled=True, layer=trainer.layer)
    if export.embedding and (trainer.has_t5 or not trainer.text):
        _require_captions(export, trainer)
    if trainer.text and trainer.has_t5:
        sd_scripts_text.t5_length(export)  # Refuses here if the tokenizers aren't at hand.
    if export.settings.text_model and not trainer.text:
        yield "warning: --text_model has no effect, since these files hold no text"
    cache_folder.require_usable_path(export, "sd-scripts")
    if trainer.suffix == "sdxl" and np.any(np.array(cache_checks.sizes(export, found)) % _SDXL_STEP):
        yield (
            f"sd-scripts' SDXL network stops at a side that is no multiple of {_SDXL_STEP}, as some of these "
            "are. For that network, encode with --buckets=auto"
        )
    yield from cache_checks.left_out(export, used, "sd-scripts")


def _require_captions(export: Export, trainer: _Trainer) -> None:
    made = export.dataset.manifest
    uncaptioned = made.get("notes", {}).get("missing_captions", {}).get("count", 0)
    if export.text not in export.fields and uncaptioned < made["written"]:
        use = "caches a mask of each caption's tokens" if trainer.text else "embeds the captions itself"
        raise RequestError(
            f"{_name(trainer)} {use}, and the dataset has only the captions' embeddings; "
            f"encode with {export.text} in --keep, and not in --drop"
        )


def write(export: Export, rows: Rows, path: str) -> None:
    trainer = _trainer(export)
    (target,) = _pictures(export, trainer).targets
    cache_folder.write(export, rows, path, functools.partial(_cached, export, trainer, target))


def _cached(export: Export, trainer: _Trainer, target: str, row: Row) -> Cached:
    arrays = _latents(export, trainer, target, row)
    height, width = arrays["latents"].shape[1:]
    named = {f"{name}_{height}x{width}": array for name, array in arrays.items()}
    if not trainer.has_t5:  # For SD and SDXL, the sizes were added to these names after v0.10.1.
        named |= arrays
    size = [width * STRIDE, height * STRIDE]
    files = {f"{row.stem}_{size[0]:04d}x{size[1]:04d}_{trainer.suffix}.npz": _saved(named)}
    if trainer.text:
        files[f"{row.stem}_{trainer.text_suffix}.npz"] = _saved(trainer.text(export, row))
    # No such picture exists. sd-scripts finds the cache files by its name and size.
    metadata = {
        "image_path": f"{row.stem}.png",
        "caption": _caption(export, trainer, row),
        "image_size": size,
    }
    facts = {"metadata": metadata, "has_caption": bool(metadata["caption"])}
    facts["has_lines"] = any(map(_LINE_END.search, row.captions))
    return Cached(f"{size[0]}x{size[1]}", files, facts)


def _latents(export: Export, trainer: _Trainer, target: str, row: Row) -> Arrays:
    record, views = row.record, export.views
    moments = record[target].reshape(views, *record[target].shape[-3:])
    is_mirrored = record.get("flipped") if views == 2 else None  # With --flip, the mirror may come first.
    order = [1, 0] if is_mirrored is not None and is_mirrored[0] else list(range(views))
    noise = row.rng.standard_normal((*moments.shape[:-1], moments.shape[-1] // 2), np.float32)
    latents = normalization.sample(moments[order], noise)
    if trainer.is_scaled:
        latents = trainer.autoencoder.normalized(export, latents)
    size = np.array(latents.shape[2:0:-1]) * STRIDE
    original = record["original_size"] if "original_size" in export.specs else None
    original = size if original is None else original.reshape(-1, 2)[0, ::-1].astype(np.int64)
    arrays = dict(zip(("latents", "latents_flipped"), np.moveaxis(latents, -1, 1), strict=False))
    arrays |= {"original_size": original, "crop_ltrb": _fitted_box(size, original[0] / original[1])}
    if alpha := _alpha(export):
        mask = record[alpha].reshape(views, *record[alpha].shape[-2:])[order[0]]
        arrays["alpha_mask"] = mask.astype(np.float32) / 255
    return arrays


def _fitted_box(size: np.ndarray, aspect: float) -> np.ndarray:
    """What sd-scripts gives SDXL as the crop: the box of the whole picture, fitted inside the bucket."""
    width, height = size
    inner = np.array((height * aspect, height) if width / height > aspect else (width, width / aspect))
    corner = (size - inner) // 2
    return np.concatenate([corner, corner + inner])


def _draws_captions(export: Export, trainer: _Trainer) -> bool:
    return not trainer.text and export.fields.get(export.text, {}).get("type") in ("json", "mixed")


def _caption(export: Export, trainer: _Trainer, row: Row) -> str:
    """Where sd-scripts embeds it at each step, it takes the first line, or with wildcards draws a line."""
    if trainer.text:
        return "".join(row.captions)
    lines = "\n".join(_LINE_END.sub(" ", caption) for caption in row.captions) or row.subject
    return lines.replace("{", "{{").replace("}", "}}") if _draws_captions(export, trainer) else lines


def _saved(arrays: Arrays) -> bytes:
    file, contiguous = io.BytesIO(), {name: np.asarray(it, order="C") for name, it in arrays.items()}
    np.savez(file, **contiguous)  # type: ignore[arg-type]
    return file.getvalue()


def finish(export: Export, files: list[str]) -> Iterator[str]:
    trainer, subsets = _trainer(export), cache_folder.subsets(export, files)
    _write_metadata(export, files)
    by_size = collections.defaultdict(list)
    for name, subset in subsets.items():
        by_size[tuple(subset["metadata"]["image_size"])].append(
            {
                "image_dir": cache_folder.absolute(export, name),
                "metadata_file": cache_folder.absolute(export, name, _METADATA),
                "num_repeats": subset["repeats"],
                "alpha_mask": _alpha(export) is not None,
            }
        )
    general = {"enable_bucket": False, "flip_aug": export.views == 2}
    general |= {"enable_wildcard": _draws_captions(export, trainer)}
    datasets = [{"resolution": list(size), "subsets": listed} for size, listed in by_size.items()]
    yield from cache_folder.write_config(export, {"general": general, "datasets": datasets}, subsets)
    if count := sum(entry["has_lines"] for file in files for entry in cache_folder.entries(export, file)):
        yield (
            f"In {counted(count, 'row')} the caption has several lines. All are used, where sd-scripts would "
            "take a file's first line; for a caption from each line, see encode's --caption_lines"
        )
    yield "Don't give sd-scripts --validation_split: with these files it would validate on the training rows"
    yield cache_folder.instructions(export, _name(trainer), *_flags(export, trainer))


def _write_metadata(export: Export, files: list[str]) -> None:
    with export.store.stage(folder=True) as staged:
        for file in files:
            lines = collections.defaultdict(list)
            for entry in cache_folder.entries(export, file):
                lines[entry["subset"]].append(json_text(entry["metadata"]) + "\n")
            for subset, own in lines.items():
                with open(os.path.join(staged.path, subset), "a", encoding="utf-8") as metadata:
                    metadata.writelines(own)
        for subset in os.listdir(staged.path):
            export.store.publish(os.path.join(staged.path, subset), f"{subset}/{_METADATA}")


def _flags(export: Export, trainer: _Trainer) -> tuple[list[str], str]:
    """With a sentence on the text."""
    flags = ["--cache_latents", "--cache_latents_to_disk"]
    if not trainer.text:
        layer = (export.manifest.get("text_model") or {}).get("layer") or -1
        flags += [f"--clip_skip={-layer}"] if layer < -1 else []
        return flags, "It will embed the captions itself"
    flags += [
        "--cache_text_encoder_outputs",
        "--cache_text_encoder_outputs_to_disk",
        "--network_train_unet_only",
    ]
    if trainer.has_t5:
        flags.append(f"--t5xxl_max_token_length={sd_scripts_text.t5_length(export)}")
    return flags, "Its flags that change captions, or their length, have no effect on cached text"
