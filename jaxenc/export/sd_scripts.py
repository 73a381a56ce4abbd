"""sd-scripts' cache: .npz files of latents and of text, each subset's metadata, and a TOML.

Each size is a dataset of its own in the TOML, with bucketing off. So sd-scripts computes no bucket that could
differ from the record's. The text pipeline says which trainer the files are for, or else the autoencoder.
"""

import collections
import functools
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import RequestError, StorageError
from jaxenc.export import cache_checks, cache_folder, checks
from jaxenc.export.cache_checks import FLUX1, SD, SD3, SDXL, STRIDE, Autoencoder
from jaxenc.export.cache_folder import Cached, Row
from jaxenc.export.export import Export, json_text
from jaxenc.export.rows import Rows
from jaxenc.format import normalization

is_whole = cache_folder.is_whole

Arrays = dict[str, np.ndarray]
_METADATA = "metadata.jsonl"
_CLIP_TOKENS, _CLIP_WIDTHS = 77, (768, 1280)
_SDXL_STEP = 32


class _Text(NamedTuple):
    embedding: np.ndarray
    pooled: np.ndarray
    widths: list[int]
    """Of the pipeline's encoders, in its order."""
    masks: list[np.ndarray]
    """Each one's real tokens, or nothing."""

    def mask(self, encoder: int, length: int) -> np.ndarray:
        known = self.masks[encoder : encoder + 1]
        return known[0] if known and len(known[0]) == length else np.ones(length, np.int64)


def _sdxl(text: _Text) -> Arrays:
    first, second = np.split(text.embedding, text.widths[:1], axis=-1)
    return {"hidden_state1": first, "hidden_state2": second, "pool2": text.pooled}


def _sd3(text: _Text) -> Arrays:
    clips, t5 = np.split(text.embedding, [_CLIP_TOKENS])
    return {
        "lg_out": clips[:, : sum(text.widths[:2])],
        "lg_pooled": text.pooled,
        "t5_out": t5,
        "clip_l_attn_mask": text.mask(0, len(clips)),
        "clip_g_attn_mask": text.mask(1, len(clips)),
        "t5_attn_mask": text.mask(2, len(t5)),
        "apply_lg_attn_mask": np.array(False),
        "apply_t5_attn_mask": np.array(False),
    }


def _flux(text: _Text) -> Arrays:
    return {
        "l_pooled": text.pooled,
        "t5_out": text.embedding,
        "txt_ids": np.zeros((len(text.embedding), 3), np.float32),
        "t5_attn_mask": text.mask(1, len(text.embedding)),
        "apply_t5_attn_mask": np.array(False),
    }


class _Trainer(NamedTuple):
    script: str
    suffix: str
    autoencoder: Autoencoder
    text: Callable[[_Text], Arrays] | None = None
    """None for one that embeds its captions at each step."""
    text_suffix: str = ""
    layer: int = -2
    t5_start: int | None = None
    """T5's first token in the embedding. A trainer with T5 is a transformer, and packs its latents."""
    is_scaled: bool = False


_TRAINERS = {
    "SD 1.x and 2.x": _Trainer("train_network.py", "sd", SD),
    "SDXL": _Trainer("sdxl_train_network.py", "sdxl", SDXL, _sdxl, "te_outputs"),
    "SD3": _Trainer("sd3_train_network.py", "sd3", SD3, _sd3, "sd3_te", t5_start=_CLIP_TOKENS),
    "FLUX.1": _Trainer("flux_train_network.py", "flux", FLUX1, _flux, "flux_te", -1, 0, is_scaled=True),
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
    if trainer.t5_start is not None:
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
    if (
        trainer.suffix == "sdxl"
        and trainer.text
        and len(export.manifest["text_model"].get("widths", ())) == 1
    ):
        raise RequestError(
            "sd-scripts needs both CLIPs' states; give SDXL's base as --text_model, not its refiner"
        )
    used = [*found.targets, *filter(None, [_alpha(export)])]
    if alpha := _alpha(export):
        cache_checks.require_everywhere(export, _name(trainer), alpha, "encode them all with --alpha_mask")
    if trainer.text:
        used += cache_checks.text_fields(export, _name(trainer), is_pooled=True, layer=trainer.layer)
    elif export.embedding and export.text not in export.fields:
        if "missing_captions" not in export.manifest.get("notes", ()):
            raise RequestError(
                f"{_name(trainer)} embeds the captions itself, and the dataset has only their embeddings; "
                f"encode with {export.text} in --keep, and not in --drop"
            )
    cache_folder.require_usable_path(export, "sd-scripts")
    if trainer.suffix == "sdxl" and np.any(np.array(cache_checks.sizes(export, found)) % _SDXL_STEP):
        yield (
            f"sd-scripts' SDXL network stops at a side that is no multiple of {_SDXL_STEP}, as some of these "
            "are. For that network, encode with --buckets=auto"
        )
    if trainer.text and trainer.t5_start is not None and not _tokenizers(export):
        yield (
            "The captions or the text model's tokenizers aren't at hand, so the attention masks are all "
            "ones. sd-scripts reads masks only with --apply_t5_attn_mask, and then embeds the captions again"
        )
    unused = [
        name for name in export.arrays if name not in used and export.fields[name].get("role") != "geometry"
    ]
    yield from checks.left_out(unused, "sd-scripts")


@functools.lru_cache(1)
def _tokenizers(export: Export) -> list[tuple[Any, int]]:
    """Each encoder's, with its length. A dataset holds no token counts where the padding is stored."""
    from jaxenc.models.loading.resolve import find_files
    from jaxenc.models.text.files import find_text_model
    from jaxenc.models.text.model import describe_model
    from jaxenc.models.text.settings import TextSettings

    if export.text not in export.fields:
        return []
    name, length = export.manifest["text_model"]["name"], _t5_length(export, _trainer(export))
    try:
        model = describe_model(
            find_text_model(*find_files(name)), TextSettings(text_model=name, text_length=length)
        )
    except (RequestError, StorageError, OSError):
        return []
    return [(each.tokenizer, each.length) for each in model.components]


def _t5_length(export: Export, trainer: _Trainer) -> int:
    return int(export.padding["length"] - trainer.t5_start)


def write(export: Export, rows: Rows, path: str) -> None:
    trainer = _trainer(export)
    (target,) = _pictures(export, trainer).targets
    cache_folder.write(export, rows, path, functools.partial(_cached, export, trainer, target))


def _cached(export: Export, trainer: _Trainer, target: str, row: Row) -> Cached:
    arrays = _latents(export, trainer, target, row)
    height, width = arrays["latents"].shape[1:]
    named = {f"{name}_{height}x{width}": array for name, array in arrays.items()}
    if trainer.t5_start is None:  # For SD and SDXL, the sizes were added to these names after v0.10.1.
        named |= arrays
    size = [width * STRIDE, height * STRIDE]
    files = {f"{row.stem}_{size[0]:04d}x{size[1]:04d}_{trainer.suffix}.npz": _saved(named)}
    if trainer.text:
        files[f"{row.stem}_{trainer.text_suffix}.npz"] = _saved(trainer.text(_text(export, trainer, row)))
    # No such picture exists. sd-scripts finds the cache files by its name and size.
    metadata = {
        "image_path": f"{row.stem}.png",
        "caption": _caption(export, trainer, row),
        "image_size": size,
    }
    has_caption = {"has_caption": bool(metadata["caption"])}
    return Cached(f"{size[0]}x{size[1]}", files, {"metadata": metadata} | has_caption)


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


def _text(export: Export, trainer: _Trainer, row: Row) -> _Text:
    embedding, pooled = (
        cache_checks.only_caption(export, array).astype(np.float32)
        for array in (export.padded_embedding(row.record), row.record[export.pooled or ""])
    )
    masks = [
        (np.arange(length) < len(tokenizer.encode("".join(row.captions), length)[0])).astype(np.int64)
        for tokenizer, length in (_tokenizers(export) if trainer.t5_start is not None else ())
    ]
    return _Text(embedding, pooled, export.manifest["text_model"].get("widths", _CLIP_WIDTHS), masks)


def _draws_captions(export: Export, trainer: _Trainer) -> bool:
    return not trainer.text and export.fields.get(export.text, {}).get("type") in ("json", "mixed")


def _caption(export: Export, trainer: _Trainer, row: Row) -> str:
    """Where sd-scripts embeds it at each step, it takes the first line, or with wildcards draws a line."""
    if trainer.text:
        return "".join(row.captions)
    lines = "\n".join(caption.replace("\n", " ") for caption in row.captions) or row.subject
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
    if trainer.t5_start is not None:
        flags.append(f"--t5xxl_max_token_length={_t5_length(export, trainer)}")
    return flags, "Its flags that change captions, or their length, have no effect on cached text"
