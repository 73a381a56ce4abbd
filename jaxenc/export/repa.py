"""REPA's folder: EDM2's files twice, the pictures under `images/` and their latents under `vae-sd/`.

REPA sorts each folder's files by path, and pairs them by position. A row's two paths differ only in parts
that all rows share, so any sort gives both folders one order. `vae-sd/dataset.json` comes last, and REPA
can't open an unfinished export without it.
"""

from collections.abc import Iterator

from jaxenc.errors import RequestError
from jaxenc.export import checks, edm2
from jaxenc.export.export import Export
from jaxenc.export.rows import Rows
from jaxenc.format.normalization import Normalization

PICTURES, LATENTS = "images/", "vae-sd/"
_SIDES = (256, 512)


def check(export: Export) -> Iterator[str]:
    name = checks.only_still(export, "repa")
    pixels = _pixels_of(name)
    faults = [*_model_faults(export)]
    if pixels not in export.specs or export.specs[pixels].role != "rgb" or export.absent(pixels):
        faults.append((f"the dataset lacks the pictures themselves ({pixels})", "--pixel_fields=image"))
    faults += checks.label_faults(export)
    if faults:
        causes, flags = zip(*faults, strict=True)
        raise RequestError(f"REPA would misread this: {'; '.join(causes)}. Encode with {' and '.join(flags)}")
    if not export.was_begun:  # Pixels are large, so a rerun doesn't read them for this again.
        checks.count_classes(export, "REPA")
    height, width, _ = export.specs[pixels].shape
    if height != width or height not in _SIDES:
        yield (
            f"The pictures are {height}x{width}, and REPA's train.py must be changed for any but squares of "
            f"{' or '.join(map(str, _SIDES))}. Or encode with one of those as --resolution"
        )
    yield from checks.left_out([other for other in export.arrays if other not in (name, pixels)], "repa")


def _pixels_of(moments: str) -> str:
    return f"{moments.rpartition('_')[0]}_pixels"


def _model_faults(export: Export) -> Iterator[tuple[str, str]]:
    """Each with the flag that mends it. REPA has the SD VAE's shape and scale built in."""
    model, scaling = export.model, Normalization.of(export.model)
    if model["kind"] != "kl":
        fault = "the dataset holds no latents"
    elif (shape := (_channels(export), model["stride"])) != (4, 8):
        fault = "the autoencoder has {} channels and stride {}, not the SD VAE's 4 and 8".format(*shape)
    elif not scaling.is_known:
        fault = "the autoencoder's files give no scale, so it may not be the SD VAE"
    elif scaling.scale != edm2.SD_SCALE or scaling.shift:
        fault = f"the autoencoder's latents aren't normalised as the SD VAE's are, by {edm2.SD_SCALE} alone"
    elif model["pixel_range"] != "signed":
        yield "the latents are of pixels in 0..1, not -1..1", "--pixel_range=signed"
        return
    else:
        return
    yield fault, "--model=sd-vae-ft-mse"


def _channels(export: Export) -> int:
    return int(export.pictures[checks.only_still(export, "repa")].shape[-1]) // 2


def write(export: Export, rows: Rows, path: str) -> None:
    name = checks.only_still(export, "repa")
    edm2.write_folders(export, rows, path, {LATENTS: name, PICTURES: _pixels_of(name)})


def finish(export: Export, files: list[str]) -> Iterator[str]:
    largest = max(edm2.write_labels(export, files, LATENTS))
    height = export.specs[_pixels_of(checks.only_still(export, "repa"))].shape[0]
    # REPA takes the label --num-classes for "no class", so too low a count would train on it unnoticed.
    classes = max(largest + 1, len(export.manifest["classes"]))
    yield f"Give REPA's train.py this folder as --data-dir, --resolution={height} and --num-classes={classes}"
