"""Reads a checkpoint, with its config if it has one, into weights under taming's names."""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxenc.errors import RequestError, describe
from jaxenc.models.architecture import Architecture
from jaxenc.models.checkpoints import formats, locate, names, shapes
from jaxenc.models.checkpoints.configs import ModelConfig, read_config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    label: str
    """The file, and its config, as messages name them."""
    weights: dict[str, np.ndarray]
    """float32 and finite, under taming's names and in torch's layouts. Not yet checked for completeness."""
    naming: names.Naming
    architecture: Architecture
    config: ModelConfig


@dataclasses.dataclass(frozen=True)
class LabelledConfig:
    label: str
    config: ModelConfig


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    """Puts a file's name before whatever is found wrong with it."""
    try:
        yield
    except (RequestError, OSError) as error:
        raise RequestError(f"{label}: {describe(error)}") from error


def read_first_config(files: locate.Files, paths: list[str]) -> LabelledConfig | None:
    """The first of `paths` that describes an autoencoder."""
    for path in paths:
        local = files.fetch(path)
        with blaming(files.label(path)):
            if config := read_config(local):
                return LabelledConfig(files.label(path), config)
    return None


def read_checkpoint(files: locate.Files, path: str, config: LabelledConfig | None = None) -> Checkpoint:
    """Reads the file or folder at `path`. Without `config`, it looks for one beside the weights."""
    if not path or files.entries(path):
        path = locate.find_weights(files, path)
    # The config comes first, so that an unsupported model is refused before its download.
    config = config or read_first_config(files, locate.config_candidates(files, path))
    local, label = files.fetch(path), files.label(path)
    with blaming(label):
        file_format = formats.detect_format(local)
    if file_format == "archive":
        with _unzipped(local, label) as members:
            return read_checkpoint(members, "", config)
    with blaming(label):
        weights, naming, measured_scale = _read_weights(local, file_format)
        inferred = shapes.infer_architecture(weights) | {"normalized_codebook": naming.family == "llamagen"}
    stated = config.config if config else ModelConfig()
    if measured_scale is not None:
        stated = dataclasses.replace(stated, scale=measured_scale)
    if stated.pixel_range is None and file_format == "Flax msgpack" and naming.family == "taming":
        stated = dataclasses.replace(stated, pixel_range="unit")  # As DALL·E mini feeds vqgan-jax.
    label = f"{label} (with {config.label})" if config else label
    with blaming(label):
        architecture = _architecture(inferred | dict(stated.architecture))
    return Checkpoint(label=label, weights=weights, naming=naming, architecture=architecture, config=stated)


def _read_weights(path: Path, file_format: str) -> tuple[dict[str, np.ndarray], names.Naming, float | None]:
    """The autoencoder's weights, their naming, and the scale of latents if a diffusion model measured one."""
    weights = {}
    with formats.open_weights(path, file_format) as stored:
        prefix = names.find_prefix(stored)
        kept = names.model_names(stored, prefix)
        naming = names.detect_naming(kept)
        for name in kept:
            array = stored[prefix + name]()
            if array.dtype.kind in "iubc":
                raise RequestError(f"{name} is {array.dtype}, and only floating-point weights are supported.")
            array = array.astype(np.float32, copy=False)
            if not np.isfinite(array).all():
                raise RequestError(f"{name} holds non-finite values (NaN or infinity).")
            ours = naming.to_taming(name)
            if ours in weights:
                raise RequestError(f"{name} is there twice, under two names.")
            # diffusers' attention has matrices where the others have 1x1 convolutions.
            weights[ours] = array[:, :, None, None] if array.ndim == 2 and ".attn" in ours else array
        read_scale = stored.get(prefix.removesuffix("first_stage_model.") + "scale_factor")
        return weights, naming, read_scale().item() if read_scale else None


def _architecture(fields: dict[str, object]) -> Architecture:
    try:
        return Architecture.from_json(fields)
    except TypeError as error:
        raise RequestError(f"a setting of the architecture has the wrong type ({error}).") from error
    except RequestError as error:
        if "norm groups" in str(error) and "norm_groups" not in fields:
            raise RequestError(
                f"{error} Weights don't show the number of groups: state it in a config file, and pass that"
                " as --model_config (`config=` in Python)."
            ) from error
        raise


@contextlib.contextmanager
def _unzipped(path: Path, label: str) -> Iterator[locate.Files]:
    """A zip's members. Those fetched are unpacked, under names of our choosing, until the block ends."""
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(prefix="jaxenc-") as scratch:

        def fetch(name: str) -> Path:
            copy = Path(scratch, str(archive.namelist().index(name)))
            try:
                with archive.open(name) as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
            except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
                raise RequestError(f"{label}: can't unpack {name} ({describe(error)}).") from error
            return copy

        entries = functools.partial(locate.entries_among, archive.namelist())
        yield locate.Files(entries, fetch, lambda name: f"{name} in {label}" if name else label)
