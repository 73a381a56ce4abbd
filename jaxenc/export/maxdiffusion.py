"""TFRecords of serialized tensors, as maxdiffusion's SD, SDXL, Flux and Wan trainers parse them.

The dataset's text pipeline says which trainer it is for.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxenc.errors import RequestError
from jaxenc.export import checks, tfrecord
from jaxenc.export.export import Export
from jaxenc.export.rows import Rows
from jaxenc.format import normalization
from jaxenc.format.specs import TIME

Features = dict[str, np.ndarray]
_SCHNELL_LENGTH = 256


class _Row(NamedTuple):
    """In float32."""

    moments: np.ndarray
    embedding: np.ndarray
    pooled: Any
    normalize: Callable[[np.ndarray], np.ndarray]
    rng: np.random.Generator

    def latents(self) -> np.ndarray:
        noise = self.rng.standard_normal((*self.moments.shape[:-1], self.moments.shape[-1] // 2), np.float32)
        return self.normalize(normalization.sample(self.moments, noise))


def _sd(row: _Row) -> Features:
    return {"moments": row.moments, "clip_embeddings": row.embedding}


def _sdxl(row: _Row) -> Features:
    return {
        "pixel_values": row.latents().transpose(2, 0, 1),
        # Parsed, but never used beside cached embeddings. A dataset holds no token ids.
        "input_ids": np.zeros((2, len(row.embedding)), np.int32),
        "prompt_embeds": row.embedding,
        "text_embeds": row.pooled,
    }


def _flux(row: _Row) -> Features:
    """This trainer's own preprocessing takes the mean, and draws no noise."""
    latents = row.normalize(normalization.mean_and_deviation(row.moments)[0])
    rows, columns = latents.shape[0] // 2, latents.shape[1] // 2
    packed = latents.reshape(rows, 2, columns, 2, -1).transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)
    return {
        "pixel_values": packed.astype(ml_dtypes.bfloat16),
        "input_ids": np.zeros((len(row.embedding), 3), ml_dtypes.bfloat16),  # The text's positions.
        "text_embeds": row.embedding,
        "prompt_embeds": row.pooled,
        "img_ids": np.indices((1, rows, columns), np.float32).reshape(3, -1).T,
    }


def _wan(row: _Row) -> Features:
    latents = row.latents()
    clip = latents.reshape(-1, *latents.shape[-3:])  # A still is a clip of one frame.
    return {"latents": clip.transpose(3, 0, 1, 2), "encoder_hidden_states": row.embedding}


class _Trainer(NamedTuple):
    name: str
    features: Callable[[_Row], Features]
    preset: str
    channels: int
    scale: float | None
    """None where the latents are normalised by channel."""
    text_widths: tuple[int, ...]
    is_pooled: bool = False


_TRAINERS = {
    "SD 1.x and 2.x": _Trainer("SD", _sd, "sd-vae-ft-mse", 4, 0.18215, (768, 1024)),
    "SDXL": _Trainer("SDXL", _sdxl, "sdxl-vae", 4, 0.13025, (2048,), is_pooled=True),
    "FLUX.1": _Trainer("Flux", _flux, "flux1-vae", 16, 0.3611, (4096,), is_pooled=True),
    "Wan": _Trainer("Wan", _wan, "wan2.1-vae", 16, None, (4096,)),
}


def _trainer(export: Export) -> _Trainer:
    text = export.manifest.get("text_model")
    if not text:
        found = "the dataset has none"
    elif text["pipeline"] in _TRAINERS:
        return _TRAINERS[text["pipeline"]]
    else:
        found = f"the dataset's are from {text['pipeline'] or 'a bare encoder, which pads them differently'}"
    raise RequestError(
        "--format=maxdiffusion needs the text embeddings of an SD, SDXL, FLUX.1 or Wan pipeline, "
        f"and {found}; give that pipeline as --text_model to encode or rewrite"
    )


def check(export: Export) -> Iterator[str]:
    name = checks.only_picture(export, "maxdiffusion")
    if export.pictures[name].role != "moments":
        raise RequestError(
            "--format=maxdiffusion holds a KL model's latents, "
            f"and the dataset has {export.pictures[name].role}; "
            "encode with the autoencoder of SD, SDXL, FLUX.1 or Wan, or choose --format=hub"
        )
    trainer = _trainer(export)
    used = [name, *_text_fields(export, trainer)]
    _require_autoencoder(export, trainer)
    _require_shape(export, trainer, name)
    length = f"max_sequence_length={_flux_length(export)}, " if trainer.name == "Flux" else ""
    yield (
        f"For maxdiffusion's {trainer.name} trainer: set dataset_type=tfrecord, {length}"
        "cache_latents_text_encoder_outputs=True, and train_data_dir to this folder"
    )
    if trainer.name == "Flux" and export.padding["length"] != _SCHNELL_LENGTH:
        yield (
            f"FLUX.1-schnell takes {_SCHNELL_LENGTH} tokens. To train that, encode with "
            f"--text_length={_SCHNELL_LENGTH}"
        )
    yield from _unusual_sizes(export, trainer, name, used[1])
    if export.settings.seed and trainer.name in ("SD", "Flux"):
        yield f"The {trainer.name} trainer's latents aren't sampled here, so --seed affects only --shuffle"
    yield from checks.left_out([field for field in export.arrays if field not in used], "maxdiffusion")


def _flux_length(export: Export) -> int:
    """The tokens that the trainer must be compiled for.

    FLUX.1-schnell's text encoders are FLUX.1-dev's, so a dataset tells them apart only by name. The cut must
    come before T5, which attends to its padding: the first 256 of 512 states are other values.
    """
    length = int(export.padding["length"])
    if "schnell" in export.manifest["text_model"]["name"].lower() and length != _SCHNELL_LENGTH:
        raise RequestError(
            f"maxdiffusion compiles FLUX.1-schnell for {_SCHNELL_LENGTH} tokens, and the dataset's "
            f"embeddings have {length}; give encode or rewrite that --text_model with "
            f"--text_length={_SCHNELL_LENGTH}. To train FLUX.1-dev, give it as --text_model"
        )
    return length


def _text_fields(export: Export, trainer: _Trainer) -> list[str]:
    """The embedding, then the pooled one if the trainer takes it."""
    if export.has_caption_axis:
        raise RequestError(
            "--format=maxdiffusion holds one caption a record, and the dataset has lists of them; embed a "
            "field that holds one (--text_field), or choose --format=hub or --format=webdataset"
        )
    names = [export.embedding, export.pooled] if trainer.is_pooled else [export.embedding]
    if any(name is None or export.absent(name) for name in names):
        raise RequestError(
            f"maxdiffusion's {trainer.name} trainer needs all of the text model's outputs in every record, "
            "and the dataset lacks some; encode it without dropping them"
        )
    return [name for name in names if name]


def _require_autoencoder(export: Export, trainer: _Trainer) -> None:
    scaling, is_wan = normalization.Normalization.of(export.model), trainer.name == "Wan"
    remedy = f"encode with --model={trainer.preset}, or with a config that states what that model's does"
    if bool(export.model.get("causal")) != is_wan:
        fault = "is no causal video model" if is_wan else "is a causal video model"
    elif scaling.statistics and not is_wan:
        fault = "normalises its latents by channel"
    elif scaling.shift and trainer.name in ("SD", "SDXL"):
        fault = "shifts its latents"
    elif export.model["pixel_range"] != "signed":
        fault, remedy = "was given pixels in 0..1", "encode with --pixel_range=signed"
    elif not scaling.is_known and trainer.name != "SD":  # SD's trainer scales them itself.
        fault = "gives no scale or statistics for its latents"
    else:
        return
    raise RequestError(
        f"the dataset's text embeddings are for maxdiffusion's {trainer.name} trainer, but its autoencoder "
        f"{fault}; {remedy}"
    )


def _require_shape(export: Export, trainer: _Trainer, name: str) -> None:
    spec = export.pictures[name]
    if TIME in spec.axes and trainer.name != "Wan":
        raise RequestError(
            f"maxdiffusion's {trainer.name} trainer takes stills, and {name} holds clips; choose --format=hub"
        )
    if None in spec.shape:
        raise RequestError(
            "maxdiffusion batches clips of one length, and the dataset's vary; encode with --short_clips=skip"
        )
    if trainer.name == "Flux" and (spec.shape[0] % 2 or spec.shape[1] % 2):
        raise RequestError(
            f"Flux packs latents in 2x2 patches, and the dataset's are {spec.shape[0]}x{spec.shape[1]}; "
            f"encode with a --resolution that is a multiple of {2 * export.model['stride']}"
        )


def _unusual_sizes(export: Export, trainer: _Trainer, name: str, embedding: str) -> Iterator[str]:
    """A model of the user's own may differ from the published one, so these aren't refused."""
    height, width, channels = export.pictures[name].shape[-3:]
    sizes = {
        "latent channels": (channels // 2, (trainer.channels,)),
        "stride": (export.model["stride"], (8,)),
        "latent scale": (export.model["scale"], (trainer.scale,)),
        "text width": (export.specs[embedding].shape[-1], trainer.text_widths),
    }
    unusual = [
        f"{what} {found}, not {' or '.join(map(str, usual))}"
        for what, (found, usual) in sizes.items()
        if found is not None and found not in usual
    ]
    if unusual:
        yield (
            f"The dataset doesn't match the published {trainer.name} model ({'; '.join(unusual)}). "
            f"For that model, encode with --model={trainer.preset} and its whole pipeline as --text_model"
        )
    if height != width and trainer.name != "Wan":
        yield f"maxdiffusion's {trainer.name} trainer is compiled for square pictures, and these aren't"


def write(export: Export, rows: Rows, path: str) -> None:
    trainer, name = _trainer(export), checks.only_picture(export, "maxdiffusion")
    normalize = normalization.Normalization.of(export.model).apply
    with open(path, "wb") as file:
        for number, record in rows:
            row = _Row(
                record[name].astype(np.float32),
                export.padded_embedding(record).astype(np.float32),
                record[export.pooled].astype(np.float32) if export.pooled and trainer.is_pooled else None,
                normalize,
                np.random.default_rng([export.settings.seed % 2**64, number]),
            )
            features = {new: tfrecord.serialize_tensor(array) for new, array in trainer.features(row).items()}
            file.write(tfrecord.framed(tfrecord.example(features | {"key": record.get("key", "").encode()})))
