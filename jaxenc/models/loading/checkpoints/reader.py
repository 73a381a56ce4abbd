"""Reads a checkpoint, with its config if it has one, into weights under its family's names."""

import contextlib
import dataclasses
import functools
import posixpath
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxenc.errors import RequestError, describe
from jaxenc.models.families.table import FAMILIES
from jaxenc.models.loading.checkpoints import LazyWeights, configs, formats, locate, names
from jaxenc.models.loading.checkpoints.checkpoint import Checkpoint, Family, WeightsFile
from jaxenc.models.loading.checkpoints.configs import ModelConfig
from jaxenc.models.loading.files import Files, entries_among, errors_naming, first_few


def read_checkpoint(files: Files, path: str, config: ModelConfig | None = None) -> Checkpoint:
    """Reads the file or folder at `path`. Without `config`, it looks for one beside the weights."""
    if not path or files.entries(path):
        path = locate.find_weights(files, path)
    # The config comes first, so that an unsupported model is refused before its download.
    config = config or read_first_config(files, locate.config_candidates(files, path))
    local, label = files.fetch(path), files.label(path)
    with errors_naming(label):
        file_format = formats.detect_format(local)
    if file_format == "archive":
        with _unzipped(local, label) as members:
            return read_checkpoint(members, "", config)
    label = f"{label} (with {config.label})" if config and config.label else label
    with errors_naming(label), formats.open_weights(local, file_format) as stored:
        family, prefix = _find_family(stored)
        if config and config.family not in (None, family.name):
            raise RequestError(
                f"the config is of the {config.family} family, and the weights of {family.name}."
            )
        file = WeightsFile(label, posixpath.basename(path), file_format, stored, prefix)
        return family.read_checkpoint(file, config or ModelConfig())


def read_first_config(files: Files, groups: list[list[str]]) -> ModelConfig | None:
    """From the first group of paths in which any describes an autoencoder. Those that do must agree."""
    for paths in groups:
        if found := [config for path in paths if (config := _read_config(files, path))]:
            if other := next((config for config in found if config != found[0]), None):
                raise RequestError(
                    f"{found[0].label} and {other.label} both lie beside the weights, and describe different"
                    " models. Pass the right one as --model_config (`config=` in Python)."
                )
            return found[0]
    return None


def _read_config(files: Files, path: str) -> ModelConfig | None:
    local, label = files.fetch(path), files.label(path)
    with errors_naming(label):
        try:
            config = _interpret(configs.read_settings(local))
        except RequestError:
            raise
        except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
            raise RequestError(f"a setting has the wrong type ({describe(error)}).") from error
    return config and dataclasses.replace(config, label=label)


def _interpret(settings: dict[str, Any]) -> ModelConfig | None:
    if "jaxenc_model" in settings:
        return configs.read_own_config(settings)
    configs.require(settings, _class_name=[name for family in FAMILIES for name in family.diffusers_classes])
    for family in FAMILIES:
        if config := family.read_config(settings):
            return dataclasses.replace(config, family=family.name)
    if statistics := configs.statistics(settings, configs.number(settings.get("scaling_factor"))):
        return ModelConfig(statistics=statistics)
    if name := settings.get("model_type") or settings.get("architectures"):
        raise configs.unknown_class(name)
    return None


def _find_family(stored: LazyWeights) -> tuple[Family, str]:
    """With the prefix of its weights' names."""
    for family in FAMILIES:
        if (prefix := names.find_prefix(stored, family.anchor)) is not None:
            return family, prefix
    contents = f"its weights are {first_few(stored)}" if stored else "it has no weights at all"
    raise RequestError(f"it holds no supported autoencoder (no encoder.conv_in.weight); {contents}.")


@contextlib.contextmanager
def _unzipped(path: Path, label: str) -> Iterator[Files]:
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

        entries = functools.partial(entries_among, archive.namelist())
        yield Files(entries, fetch, lambda name: f"{name} in {label}" if name else label)
