"""The config files that come with weights. Each family interprets its own, with the helpers here."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from jaxenc.errors import RequestError, describe
from jaxenc.format.normalization import Normalization, Statistics
from jaxenc.models.loading.files import refuse_lfs_pointer

_OWN_SETTINGS = {
    "jaxenc_model", "architecture", "pixel_range", "resolution",
    "scale", "shift", "latents_mean", "latents_std",
}  # fmt: skip
DESCRIBE_IT = "describe it in a config file, and pass that as --model_config (`config=` in Python)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What is known of a model apart from its weights. None, or a field left out, is not stated."""

    label: str = dataclasses.field(default="", compare=False)
    """The config file, as messages name it. Empty if there is none."""
    family: str | None = None
    architecture: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Whatever else the family needs to read the weights."""
    pixel_range: str | None = None
    resolution: int | None = None
    scale: float | None = None
    shift: float | None = None
    statistics: Statistics | None = None
    takes_first_frame: bool | None = None
    """Whether its image-to-video models are conditioned on a clip whose later frames are grey."""
    guesses: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each setting that no file stated, the convention that gave its value."""
    ambiguity: str | None = None
    """Why the files don't settle what the model computes. Unless a preset does, it is refused."""

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.scale, self.shift, self.statistics)

    def guessing(self, setting: str, words: str) -> Self:
        return dataclasses.replace(self, guesses={**self.guesses, setting: words})

    def guessing_range(self, pixel_range: str, reason: str) -> Self:
        words = f"pixel range {pixel_range}, since {reason} (see --pixel_range)"
        return dataclasses.replace(self.guessing("pixel_range", words), pixel_range=pixel_range)

    def without_guess(self, setting: str) -> Self:
        kept = {other: words for other, words in self.guesses.items() if other != setting}
        return dataclasses.replace(self, guesses=kept)

    def with_scale(self, scale: float | None, shift: float | None) -> Self:
        """In place of any other normalisation."""
        return dataclasses.replace(
            self.without_guess("normalization"), scale=scale, shift=shift, statistics=None
        )


class _Loader(yaml.SafeLoader):
    """Lightning's YAML files tag Python objects; they are read as the plain data under the tag."""

    def untagged(self, _tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return self.construct_mapping(node) if isinstance(node, yaml.MappingNode) else None


_Loader.add_multi_constructor("", _Loader.untagged)


def read_settings(path: Path) -> dict[str, Any]:
    """The mapping in a JSON or YAML file. It is empty if the file holds anything else."""
    refuse_lfs_pointer(path)
    data = path.read_bytes()
    try:
        try:
            settings = json.loads(data)
        except ValueError:
            settings = yaml.load(data, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise RequestError(f"this is neither JSON nor YAML ({describe(error)}).") from error
    return settings if isinstance(settings, dict) else {}


def unknown_class(name: Any) -> RequestError:
    return RequestError(
        f"unsupported architecture: the model's class is {name}, which may compute otherwise than those with"
        f" the same weights. If it doesn't, {DESCRIBE_IT}."
    )


def read_own_config(settings: dict[str, Any]) -> ModelConfig:
    """The kind that `jaxenc train` writes, and that users write for `--model_config`."""
    if settings["jaxenc_model"] != 1:
        raise RequestError(
            f"its format is {settings['jaxenc_model']!r}, and this jaxenc reads 1. Upgrade it."
        )
    if unknown := sorted(set(settings) - _OWN_SETTINGS):
        raise RequestError(f"unknown settings: {', '.join(unknown)}.")
    scale, shift = number(settings.get("scale")), number(settings.get("shift"))
    by_channel = statistics(settings, scale)
    if by_channel and shift:
        raise RequestError("it gives both a shift and latents_mean or latents_std; keep one.")
    return ModelConfig(
        architecture=dict(settings.get("architecture", {})),
        pixel_range=settings.get("pixel_range"),
        resolution=integers(settings, resolution="resolution").get("resolution"),
        scale=None if by_channel else scale,
        shift=None if by_channel else shift,
        statistics=by_channel,
    )


def statistics(settings: Mapping[str, Any], scale: float | None = None) -> Statistics | None:
    """From `latents_mean` and `latents_std`. If only one is given, the other changes nothing."""
    mean, std = (
        np.array(settings.get(name) or (), float).ravel() for name in ("latents_mean", "latents_std")
    )
    if not mean.size and not std.size:
        return None
    mean, std = mean if mean.size else np.zeros_like(std), std if std.size else np.ones_like(mean)
    if mean.size != std.size:
        raise RequestError(f"latents_mean and latents_std differ in length: {mean.size} and {std.size}.")
    if not np.isfinite([mean, std]).all() or (std <= 0).any():
        raise RequestError("latents_mean must be finite, and latents_std finite and positive.")
    return Statistics(tuple(mean.tolist()), tuple(std.tolist()), 1.0 if scale is None else scale)


def require(settings: Mapping[str, Any], **supported: list[Any]) -> None:
    for name, values in supported.items():
        if settings.get(name) is not None and settings[name] not in values:
            wanted = " or ".join(map(str, values))
            raise RequestError(f"unsupported architecture: {name} is {settings[name]!r}, not {wanted}.")


def integers(settings: Mapping[str, Any], **names: str) -> dict[str, Any]:
    """The stated ones among `names`, which maps our name for each to theirs."""
    return {ours: int(settings[theirs]) for ours, theirs in names.items() if settings.get(theirs) is not None}


def number(value: Any) -> float | None:
    if value is not None and not math.isfinite(float(value)):
        raise ValueError(f"{value} is not a finite number")
    return None if value is None else float(value)
