"""musubi-tuner's cache: two safetensors files for each picture, and a TOML that needs no pictures.

The dataset's text pipeline says which of its trainers the files are for.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy

from jaxenc.errors import RequestError
from jaxenc.export import cache_checks, cache_folder
from jaxenc.export.cache_checks import FLUX1, FLUX2, QWEN_IMAGE, WAN, Autoencoder, Pictures
from jaxenc.export.cache_folder import Cached, Row
from jaxenc.export.export import Export
from jaxenc.export.rows import Rows
from jaxenc.format import normalization
from jaxenc.format.specs import TIME

is_whole = cache_folder.is_whole

_BUCKET_STEP = 16
_FIRST_FRAME, _CLIP_FEATURES = "first_frame_moments", "clip"
_FRAMES_PER_LATENT = 4
_WAN_TOKENS = 512


class _Trainer(NamedTuple):
    script: str
    suffix: str
    """Of its files' names."""
    architecture: str
    autoencoder: Autoencoder
    layout: Literal["c t h w", "c h w", "(c y x) h w", "(y x c) h w"]
    """`y` and `x` run over a 2x2 patch."""
    latents: Literal["raw mean", "normalized mean", "normalized sample"]
    text: tuple[str, ...]
    """The names of the embedding, and of any pooled one."""
    flags: tuple[str, ...] = ()
    controls: range = range(1)
    layer: int | None = -1
    names_frames: bool = True
    """Whether a tensor's name counts its frames, before its height and width."""


def _flux2(suffix: str, architecture: str, version: str) -> _Trainer:
    usual = _Trainer("flux_2", suffix, architecture, FLUX2, "(c y x) h w", "normalized mean", ("ctx_vec",))
    return usual._replace(
        flags=(f"--model_version={version}",), controls=range(1000), layer=None, names_frames=False
    )


_KLEIN_9B, _KLEIN_9B_WIDTH = _flux2("f2k9b", "flux_2_klein_9b", "klein-base-9b"), 3 * 4096
_TRAINERS = {
    "Wan": _Trainer("wan", "wan", "wan", WAN, "c t h w", "normalized mean", ("varlen_t5",)),
    "Qwen-Image": _Trainer(
        "qwen_image", "qi", "qwen_image", QWEN_IMAGE, "c t h w", "normalized mean", ("varlen_vl_embed",)
    ),
    "Krea 2": _Trainer(
        "krea2", "kr2", "krea2", QWEN_IMAGE, "c t h w", "normalized mean", ("varlen_krea2_vl_embed",)
    ),
    "Z-Image": _Trainer(
        "zimage", "zi", "z_image", FLUX1, "c h w", "raw mean", ("varlen_llm_embed",), layer=-2
    ),
    "FLUX.2 klein": _flux2("f2k4b", "flux_2_klein_4b", "klein-base-4b"),
    "FLUX.2 dev": _flux2("f2d", "flux_2_dev", "dev"),
    "Ideogram 4": _Trainer(
        "ideogram4", "i4", "ideogram4", FLUX2, "(y x c) h w", "raw mean", ("varlen_i4_llm_features",)
    ),
    "FLUX.1": _Trainer(
        "flux_kontext",
        "fk",
        "flux_kontext",
        FLUX1,
        "c h w",
        "normalized sample",
        ("t5_vec", "clip_l_pooler"),
        controls=range(1, 2),
    ),
}


def _trainer(export: Export) -> _Trainer:
    text = export.manifest.get("text_model")
    if not text or text["pipeline"] not in _TRAINERS:
        found = f"the dataset's are from {text['pipeline'] or 'a bare encoder'}" if text else "it has none"
        raise RequestError(
            f"--format=musubi needs a dataset with the text embeddings of one of {', '.join(_TRAINERS)}, "
            f"and {found}; give that pipeline as --text_model to encode or rewrite"
        )
    width = export.specs[export.embedding].shape[-1] if export.embedding else None
    is_9b = text["pipeline"] == "FLUX.2 klein" and width == _KLEIN_9B_WIDTH
    return _KLEIN_9B if is_9b else _TRAINERS[text["pipeline"]]


def _script(trainer: _Trainer) -> str:
    return f"musubi-tuner's {trainer.script}_train_network.py"


def _pictures(export: Export, trainer: _Trainer) -> Pictures:
    is_wan = trainer.suffix == "wan"
    return cache_checks.pictures(export, _script(trainer), controls=trainer.controls, takes_clips=is_wan)


def _text_fields(export: Export, trainer: _Trainer) -> list[str]:
    is_pooled = len(trainer.text) > 1
    return cache_checks.text_fields(export, _script(trainer), is_pooled=is_pooled, layer=trainer.layer)


def check(export: Export) -> Iterator[str]:
    trainer = _trainer(export)
    yield from cache_checks.autoencoder(export, _script(trainer), trainer.autoencoder)
    found = _pictures(export, trainer)
    step = math.lcm(_BUCKET_STEP, 2 * export.model["stride"])
    cache_checks.require_multiples(export, _script(trainer), found, step)
    used = [*found.targets, *found.controls, *_text_fields(export, trainer)]
    if trainer.suffix == "wan":
        _require_wans_length(export)
        used += _image_to_video_fields(export)
    cache_folder.require_usable_path(export, "musubi-tuner")
    yield from cache_checks.left_out(export, used, "musubi")


def _require_wans_length(export: Export) -> None:
    """The trainer would stop at the first longer caption, in the middle of an epoch."""
    if (longest := export.fields[export.embedding or ""]["largest"][-2]) > _WAN_TOKENS:
        raise RequestError(
            f"Wan takes up to {_WAN_TOKENS} tokens, and the dataset has a caption of {longest:,}; "
            "encode without --text_length"
        )


def _image_to_video_fields(export: Export) -> list[str]:
    """Nothing for text-to-video."""
    text, trainer = export.manifest["text_model"], "Wan's image-to-video trainer"
    if _FIRST_FRAME not in export.fields:
        if "ImageToVideo" in (text.get("class") or ""):
            raise RequestError(
                f"the dataset's --text_model is an image-to-video pipeline, and it has no {_FIRST_FRAME}; "
                "encode clips with --first_frame, or with a text-to-video pipeline"
            )
        return []
    names = [_FIRST_FRAME]
    if _CLIP_FEATURES in export.specs:
        names.append(_CLIP_FEATURES)
    elif text.get("has_image_encoder"):
        raise RequestError(
            "Wan 2.1's image-to-video also needs CLIP's features of the first frame; store them as "
            f"jaxenc.encode(host_features={{{_CLIP_FEATURES!r}: ...}}). Wan 2.2's needs none: for that, "
            "encode with --text_model=Wan-AI/Wan2.2-I2V-A14B-Diffusers"
        )
    for name in names:
        cache_checks.require_everywhere(export, trainer, name, "encode clips alone")
    if _CLIP_FEATURES in names and len(export.specs[_CLIP_FEATURES].shape) != 3:
        raise RequestError(
            f"{trainer} takes {_CLIP_FEATURES} as [tokens, width] for each frame, and the dataset's is "
            f"{list(export.specs[_CLIP_FEATURES].shape)}; mend it, or rewrite --drop={_CLIP_FEATURES}"
        )
    return names


def write(export: Export, rows: Rows, path: str) -> None:
    trainer = _trainer(export)
    cache = functools.partial(_cached, export, trainer, _pictures(export, trainer))
    cache_folder.write(export, rows, path, cache)


def _cached(export: Export, trainer: _Trainer, found: Pictures, row: Row) -> Cached:
    """The trainer batches by the size in a file's name, so that is the encoded size and not the original."""
    target, record = found.target_in(row.record), row.record
    latents = {"latents": _latents(export, trainer, row, target)}
    for number, name in enumerate(name for name in found.controls if record[name] is not None):
        control = "latents_control" if trainer.controls.start else f"latents_control_{number}"
        latents[control] = _latents(export, trainer, row, name)
    if _FIRST_FRAME in record:
        first_frame = _latents(export, trainer, row, _FIRST_FRAME)
        is_given = np.zeros((_FRAMES_PER_LATENT, *first_frame.shape[1:]), np.float32)
        is_given[:, 0] = 1
        latents["latents_image"] = np.concatenate([is_given, first_frame])
    tensors = {f"{name}_{_size_in_name(trainer, array)}": array for name, array in latents.items()}
    if _FIRST_FRAME in record and _CLIP_FEATURES in export.specs:
        tensors["clip"] = record[_CLIP_FEATURES][0].astype(np.float32)
    height, width = (side * export.model["stride"] for side in record[target].shape[-3:-1])
    is_clip = TIME in export.pictures[target].axes
    frames = f"_00000-{_frames(len(record[target])):03d}" if is_clip else ""
    files = {
        f"{row.stem}{frames}_{width:04d}x{height:04d}_{trainer.suffix}": tensors,
        f"{row.stem}_{trainer.suffix}_te": _text(export, trainer, record),
    }
    saved = {f"{name}.safetensors": _saved(trainer, tensors) for name, tensors in files.items()}
    return Cached("videos" if is_clip else "images", saved, {"is_clip": is_clip})


def _frames(latent_frames: int) -> int:
    return 1 + (latent_frames - 1) * _FRAMES_PER_LATENT


def _latents(export: Export, trainer: _Trainer, row: Row, name: str) -> np.ndarray:
    latents, deviation = normalization.mean_and_deviation(row.record[name])
    if trainer.latents == "normalized sample":
        latents = latents + deviation * row.rng.standard_normal(latents.shape, np.float32)
    if trainer.latents != "raw mean":
        latents = trainer.autoencoder.normalized(export, latents)
    height, width, channels = latents.shape[-3:]
    if trainer.layout == "c t h w":
        return np.moveaxis(latents.reshape(-1, height, width, channels), -1, 0)
    if trainer.layout == "c h w":
        return np.moveaxis(latents, -1, 0)
    order = "cyxhw" if trainer.layout == "(c y x) h w" else "yxchw"
    patches = np.einsum(f"hywxc->{order}", latents.reshape(height // 2, 2, width // 2, 2, channels))
    return np.reshape(patches, (-1, height // 2, width // 2))


def _size_in_name(trainer: _Trainer, latents: np.ndarray) -> str:
    frames = [math.prod(latents.shape[1:-2])] if trainer.names_frames else []
    return "x".join(map(str, [*frames, *latents.shape[-2:]]))


def _text(export: Export, trainer: _Trainer, record: dict[str, Any]) -> dict[str, np.ndarray]:
    """In the stored type. A row has bfloat16 as float32, and only the field's constant says so."""
    tensors, constants = {}, export.manifest.get("constants") or {}
    for name, field in zip(trainer.text, (export.embedding or "", export.pooled or ""), strict=False):
        array = cache_checks.only_caption(export, record[field])
        is_bfloat16 = constants.get(field, {}).get("dtype") == "bfloat16"
        tensors[name] = array.astype(ml_dtypes.bfloat16) if is_bfloat16 else array
    return tensors


def _saved(trainer: _Trainer, tensors: dict[str, np.ndarray]) -> bytes:
    """The library writes an array's memory as it lies, and several entries of metadata in any order."""
    named = {f"{name}_{array.dtype.name}": np.ascontiguousarray(array) for name, array in tensors.items()}
    return safetensors.numpy.save(named, metadata={"architecture": trainer.architecture})


def finish(export: Export, files: list[str]) -> Iterator[str]:
    trainer, subsets = _trainer(export), cache_folder.subsets(export, files)
    found = _pictures(export, trainer)
    # With bucket_no_upscale, a picture within this area keeps its size. Under 32 px the trainer divides by 0.
    height, width = (max(32, side) for side in max(cache_checks.sizes(export, found), key=math.prod))
    general = {
        "resolution": [width, height],
        "enable_bucket": True,
        "bucket_no_upscale": True,
        "batch_size": 1,
    }
    datasets = []
    for name, subset in subsets.items():
        folder, kind = cache_folder.absolute(export, name), "video" if subset["is_clip"] else "image"
        dataset = {f"{kind}_directory": folder, "cache_directory": folder, "num_repeats": subset["repeats"]}
        if subset["is_clip"]:  # It is required, though each file's name gives that clip's length.
            (clips,) = (name for name in found.targets if TIME in export.pictures[name].axes)
            dataset["target_frames"] = [_frames(export.fields[clips]["largest"][0])]
        datasets.append(dataset)
    yield from cache_folder.write_config(export, {"general": general, "datasets": datasets}, subsets)
    flags, other_models = _flags(export, trainer)
    advice = (
        f"{other_models}Don't run its caching scripts: they delete the files whose pictures they don't find"
    )
    yield cache_folder.instructions(export, _script(trainer), flags, advice)


def _flags(export: Export, trainer: _Trainer) -> tuple[list[str], str]:
    """With a sentence on the other models that the files suit."""
    if trainer.suffix != "wan":
        return list(trainer.flags), ""
    if _FIRST_FRAME not in export.fields:
        return [], "Add your model's --task: the files suit t2v-1.3B, t2v-14B and t2v-A14B alike. "
    if _CLIP_FEATURES in export.specs:
        return ["--task=i2v-14B"], "The files suit Wan 2.2's task i2v-A14B too. "
    return ["--task=i2v-A14B"], "That is Wan 2.2. Wan 2.1's i2v-14B needs CLIP's features, which these lack. "
