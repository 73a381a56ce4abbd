"""From what the user typed as the model to a checkpoint: a preset, a path, a URL or a Hub id."""

import dataclasses
import difflib
import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from jaxenc.errors import RequestError
from jaxenc.models.families.protocol import Architecture
from jaxenc.models.loading import downloads
from jaxenc.models.loading.checkpoints.checkpoint import Checkpoint
from jaxenc.models.loading.checkpoints.configs import ModelConfig
from jaxenc.models.loading.checkpoints.locate import SUFFIXES
from jaxenc.models.loading.checkpoints.reader import read_checkpoint, read_first_config
from jaxenc.models.loading.files import Files, errors_naming
from jaxenc.models.loading.presets import BUILT_IN, PRESETS, Preset, preset_at
from jaxenc.storage.redaction import bare_address

_TINY = Path(__file__).parents[1] / "tiny"
_HUB_ID = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/([^@]*))?(?:@(.+))?")


class _Address(NamedTuple):
    kind: Literal["local", "url", "hub"]
    source: str
    preset: Preset | None = None
    path: str = ""
    """In a Hub repository."""
    revision: str | None = None

    def open(self) -> tuple[Files, str]:
        """The tree that the model is in, and its path there."""
        if self.kind == "hub":
            from jaxenc.models.loading.hub import hub_files  # The client is slow to import.

            return hub_files(self.source, self.revision), self.path
        return downloads.url_files(self.source) if self.kind == "url" else _local(self.source)


def resolve(model: str | os.PathLike[str], config: str | os.PathLike[str] | None) -> Checkpoint:
    stated = None
    if config is not None:
        files, path = downloads.url_files(str(config)) if "://" in str(config) else _local(config)
        if (stated := read_first_config(files, [[path]])) is None:
            raise RequestError(
                f"{files.label(path)}: this describes no autoencoder. Give taming's or LDM's YAML, or the"
                " config.json of diffusers, vqgan-jax or jaxenc."
            )
    address = _address(model)
    if address.preset and address.preset.quantizer:
        stated = stated or ModelConfig()
        architecture = {"quantizer": address.preset.quantizer, **stated.architecture}
        stated = dataclasses.replace(stated, architecture=architecture)
    checkpoint = read_checkpoint(*address.open(), stated)
    settings = checkpoint.config
    if address.preset:
        settings = _with_preset(settings, address.preset, stated or ModelConfig())
    return dataclasses.replace(checkpoint, config=_fitted(settings, checkpoint.architecture))


def _with_preset(found: ModelConfig, preset: Preset, given: ModelConfig) -> ModelConfig:
    """What the user's own config states wins over the preset, and the preset over the publisher's files."""
    given_range = None if "pixel_range" in given.guesses else given.pixel_range
    found = dataclasses.replace(
        found.without_guess("pixel_range"),
        ambiguity=None,
        pixel_range=given_range or preset.pixel_range,
        resolution=given.resolution or preset.resolution,
    )
    given_scale = None if "normalization" in given.guesses else given.scale
    if given.statistics:
        return found
    if preset.scale is None:
        return found.without_guess("normalization")
    return found.with_scale(given_scale or preset.scale, given.shift or preset.shift)


def _fitted(config: ModelConfig, architecture: Architecture) -> ModelConfig:
    """Without a normalisation that the model has no use for, or that doesn't fit its latents."""
    if architecture.codebook_size:
        return config.with_scale(None, None)
    # diffusers saves its default statistics whatever the model's size. They don't stop it from encoding.
    if config.statistics and config.statistics.channels != architecture.embed_dim:
        return config.with_scale(None, None).guessing(
            "normalization",
            f"that latents_mean and latents_std don't apply, since they are for {config.statistics.channels}"
            f" channels and the latents have {architecture.embed_dim}",
        )
    return config


def find_files(model: str) -> tuple[Files, str]:
    """The files at a URL, a local path or a Hub id, and the model's path among them. No preset applies."""
    if address := _parse(model, use_presets=False):
        return address.open()
    raise RequestError(f"{bare_address(model) or repr(model)}: no such file or folder.")


def is_downloaded(model: str) -> bool:
    """Whether it is at a URL or on the Hub. Nothing is contacted."""
    try:
        return _address(model).kind != "local"
    except RequestError:
        return False


def _address(model: str | os.PathLike[str]) -> _Address:
    """A name wins over a path that is spelt the same, so that it means one model in every folder."""
    if not isinstance(model, str) or model == "tiny":
        return _Address("local", os.fspath(_TINY if model == "tiny" else model))
    name, _, revision = model.partition("@")
    if (preset := PRESETS.get(name)) and "://" not in preset.source:
        return _Address("hub", preset.source, preset, preset.path, revision or preset.revision)
    if preset := PRESETS.get(model):
        return _Address("url", preset.source, preset)
    if address := _parse(model, use_presets=True):
        return address
    known = [*BUILT_IN, *PRESETS]
    nearest = difflib.get_close_matches(model.lower(), known, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The presets are {', '.join(known)}."
    raise RequestError(f"{bare_address(model) or repr(model)}: no such file, folder or preset. {hint}")


def _parse(model: str, *, use_presets: bool) -> _Address | None:
    """With `use_presets`, a preset's own address also gives its revision, subfolder and settings."""
    if "://" in model and not model.startswith("hf://"):
        return _Address("url", model, preset_at(model))
    if os.path.lexists(os.path.expanduser(model)):
        return _Address("local", model)
    if not (match := _HUB_ID.fullmatch(model)):
        return None
    repo, path, revision = match[1], (match[2] or "").strip("/"), match[3]
    if use_presets and (preset := preset_at(repo, path)):
        return _Address("hub", preset.source, preset, path or preset.path, revision or preset.revision)
    # A mistyped path shouldn't be sent to the Hub.
    like_a_path = os.path.isdir(repo.partition("/")[0]) or repo.lower().endswith(SUFFIXES)
    if model.startswith("hf://") or not like_a_path:
        return _Address("hub", repo, None, path, revision)
    raise RequestError(f"{model}: no such file or folder. If it is on the Hub, write hf://{model}.")


def _local(path: str | os.PathLike[str]) -> tuple[Files, str]:
    def entries(folder: str) -> list[str]:
        if not os.path.isdir(folder):
            return []
        with errors_naming(folder), os.scandir(folder) as found:
            return sorted(entry.name + "/" * entry.is_dir() for entry in found)

    # Not `resolve`: in the Hub's cache a file is a link, and its config lies beside the link.
    absolute = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(absolute):
        raise RequestError(f"{path}: no such file or folder.")
    if os.path.isdir(absolute) and not entries(absolute):
        raise RequestError(f"{path}: the folder is empty.")
    return Files(entries, Path, str), absolute
