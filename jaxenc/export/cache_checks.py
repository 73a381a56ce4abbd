"""What musubi-tuner and sd-scripts both require of a dataset. Neither checks what its cache files hold."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxenc.dataset.fields import job_settings
from jaxenc.errors import RequestError
from jaxenc.export import checks
from jaxenc.export.export import Export
from jaxenc.format.normalization import Normalization
from jaxenc.format.specs import TIME

STRIDE = 8
_STILLS_AND_CLIPS = {"image_moments", "video_moments"}
_CONTROL_NAME = re.compile("control|condition|source|reference", re.IGNORECASE)


class Autoencoder(NamedTuple):
    """One that a trainer has built in. A dataset's is known by how its latents are normalised."""

    name: str
    model: str
    """For `--model`."""
    channels: int
    scale: float | None = None
    """None where statistics normalise the latents."""
    shift: float = 0.0
    patch: int = 1
    is_causal: bool = False

    def normalized(self, export: Export, latents: np.ndarray) -> np.ndarray:
        built_in = Normalization(self.scale, self.shift)
        return np.asarray((built_in if self.scale else Normalization.of(export.model)).apply(latents))


SD = Autoencoder("SD", "sd-vae-ft-mse", 4, 0.18215)
SDXL = Autoencoder("SDXL", "sdxl-vae", 4, 0.13025)
SD3 = Autoencoder("SD3", "stabilityai/stable-diffusion-3.5-medium", 16, 1.5305, 0.0609)
FLUX1 = Autoencoder("FLUX.1", "flux1-vae", 16, 0.3611, 0.1159)
FLUX2 = Autoencoder("FLUX.2", "flux2-vae", 32, patch=2)
WAN = Autoencoder("Wan 2.1", "wan2.1-vae", 16, is_causal=True)
QWEN_IMAGE = WAN._replace(name="Qwen-Image", model="qwen-image-vae")


class Pictures(NamedTuple):
    targets: list[str]
    """The field to train on; or those of stills and of clips, where each record has one of the two."""
    controls: list[str]

    def target_in(self, record: dict[str, Any]) -> str:
        return next(name for name in self.targets if record[name] is not None)


def pictures(export: Export, trainer: str, *, controls: range, takes_clips: bool) -> Pictures:
    """`controls` holds the numbers of control pictures that the trainer takes."""
    names, specs = list(export.pictures), export.pictures
    if len(names) > 1:
        given = [f"{name}_moments" for name in job_settings(export.manifest).get("reference_fields") or ()]
        names.sort(key=lambda name: (given.index(name) if name in given else len(given), name))
        others = [name for name in names if specs[name].is_reference or _CONTROL_NAME.match(name)]
    else:
        others = []
    targets = [name for name in names if name not in others]
    is_one = len(targets) == 1 or set(targets) == _STILLS_AND_CLIPS
    counts = [export.fields[name]["count"] for name in targets]
    if not is_one or sum(counts) != export.manifest["written"] or len(others) not in controls:
        taken, remedy = "one picture", "one name in --image_fields"
        if controls.stop > 1:
            taken += " and one control picture" if controls.start else " and any control pictures"
            remedy = "each control picture in --reference_fields"
        raise RequestError(
            f"{trainer} takes {taken} from every record, and the dataset has {', '.join(names) or 'none'}; "
            f"encode with {remedy}"
        )
    if controls.start:
        require_everywhere(export, trainer, others[0], "leave those out of the input")
    if not takes_clips and (clips := [name for name in names if TIME in specs[name].axes]):
        raise RequestError(f"{trainer} takes stills, and {clips[0]} holds clips; encode stills alone")
    return Pictures(targets, others)


def require_everywhere(export: Export, trainer: str, name: str, remedy: str) -> None:
    if absent := export.absent(name):
        raise RequestError(f"{trainer} needs {name} in every row, and it is absent from {absent:,}; {remedy}")


def autoencoder(export: Export, trainer: str, wanted: Autoencoder) -> Iterator[str]:
    """Refuses another kind. A narrower model of the right kind may suit a trainer that was changed for it."""
    model, scaling = export.model, Normalization.of(export.model)
    remedy = f"encode with --model={wanted.model}"
    if model["kind"] != "kl" or not export.pictures:
        raise RequestError(f"{trainer} takes {wanted.name}'s latents, and the dataset has none; {remedy}")
    channels, stride = next(iter(export.pictures.values())).shape[-1] // 2, model["stride"]
    is_usual = (channels, stride) == (wanted.channels, STRIDE)
    described = f"has {channels} channels and stride {stride}"
    if bool(model.get("causal")) != wanted.is_causal:
        fault = f"is {'no' if wanted.is_causal else 'a'} causal video model"
    elif (wanted.is_causal and stride != STRIDE) or not (is_usual or scaling.is_known):
        fault = described
    elif not wanted.scale and (not scaling.statistics or scaling.statistics.patch[0] != wanted.patch):
        fault = "lacks that model's statistics of the latents"
    elif wanted.scale and scaling.is_known and not is_scaled_as(export, wanted):
        fault = "normalises its latents by channel"
        if not scaling.statistics:
            fault = f"has the scale {scaling.scale} and the shift {scaling.shift or 0}, not {wanted.scale}"
            fault += f" and {wanted.shift:g}"
    elif model["pixel_range"] != "signed":
        fault, remedy = "was given pixels in 0..1", "encode with --pixel_range=signed"
    else:
        if not is_usual:
            yield (
                f"The dataset's autoencoder {described}, and the published {wanted.name} one has "
                f"{wanted.channels} and {STRIDE}. For the published model, {remedy}"
            )
        return
    raise RequestError(f"{trainer} has {wanted.name}'s autoencoder, and the dataset's {fault}; {remedy}")


def is_scaled_as(export: Export, wanted: Autoencoder) -> bool:
    found = (export.model["scale"] or 0, export.model["shift"] or 0)
    return all(
        math.isclose(a, b, abs_tol=1e-4)
        for a, b in zip(found, (wanted.scale or 0, wanted.shift), strict=True)
    )


def sizes(export: Export, found: Pictures) -> list[tuple[int, int]]:
    """Each height and width in pixels that the pictures may have."""
    has_references = any(export.pictures[name].is_reference for name in found.controls)
    buckets = [it["size"] for it in export.manifest.get("buckets") or () if it["count"] or has_references]
    stride, shape = export.model["stride"], export.fields[found.targets[0]]["largest"]
    return [(height, width) for height, width in buckets or [(shape[-3] * stride, shape[-2] * stride)]]


def require_multiples(export: Export, trainer: str, found: Pictures, step: int) -> None:
    for height, width in sizes(export, found):
        if height % step or width % step:
            raise RequestError(
                f"{trainer} packs latents in 2x2 patches, and can't take pictures of {height}x{width}; "
                f"encode with a --resolution or --buckets whose sides are multiples of {step}"
            )


def text_fields(export: Export, trainer: str, *, is_pooled: bool, layer: int | None) -> list[str]:
    """The embedding, then the pooled one. `layer` is the one that the trainer's own encoding takes."""
    names = [export.embedding, export.pooled] if is_pooled else [export.embedding]
    if any(name is None or export.absent(name) for name in names):
        raise RequestError(
            f"{trainer} needs all of the text model's outputs in every record, and the dataset lacks some; "
            "give --text_model to encode or rewrite, and don't --drop them"
        )
    if export.has_caption_axis and export.fields[export.embedding or ""]["largest"][0] > 1:
        raise RequestError(
            f"{trainer} caches one caption for each picture, and the dataset has lists of them; encode "
            "without --caption_lines, or with a --text_field that holds one"
        )
    if (given := export.manifest["text_model"].get("layer")) not in (None, layer):
        raise RequestError(
            f"{trainer} would embed its own prompts from another layer than the dataset's {given}; "
            "encode without --text_layer"
        )
    return [name for name in names if name]


def left_out(export: Export, used: list[str], format: str) -> Iterator[str]:
    unused = (name for name in export.arrays if name not in used)
    return checks.left_out([name for name in unused if export.fields[name].get("role") != "geometry"], format)


def only_caption(export: Export, array: np.ndarray) -> np.ndarray:
    """An embedding, out of the list of one that `text_fields` allows."""
    return np.asarray(array[0]) if export.has_caption_axis else array
