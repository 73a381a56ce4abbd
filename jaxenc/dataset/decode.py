"""Codes back to PNG files. They are named by record number, since keys may repeat or hold anything."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

from jaxenc.dataset import sheet
from jaxenc.dataset.checks import safe_names
from jaxenc.dataset.reader import describe_unfinished, open_dataset
from jaxenc.errors import RequestError
from jaxenc.models.tokenizer import Tokenizer, load_tokenizer
from jaxenc.options import option, require_at_least, required
from jaxenc.storage import locations, streams
from jaxenc.storage.store import Store
from jaxenc.transforms.geometry import parse_resolution

_SHEET_PICTURES = 64
_LEAST_FLAT = 64  # Fewer codes in a row are more likely one row of a grid.
_VIEW_COUNTS = (1, 2, 10)

Frames = Iterator[tuple[str, np.ndarray]]
"""Each picture's file name, less `.png`, and its codes."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeSettings:
    input: str = required("An encoded dataset, or a .npy file of codes.")
    output: str | None = option(None, "A folder for the PNG files.")
    grid: str | None = option(None, "A PNG file for a sheet of the first 64 pictures.")
    limit: int | None = option(None, "Decode only the first N records.")
    model: str | None = option(None, "For a .npy file, or if the dataset's own model has moved.")
    model_config: str | None = option(None, "The model's config file, if it isn't beside the weights.")
    pixel_range: Literal["unit", "signed"] | None = option(None, "For a .npy file. By default the model's.")
    resolution: str | None = option(None, "For a .npy file whose pictures aren't square: HxW in pixels.")
    mask_id: int | None = option(None, "A code that stands for a mask. It is decoded as --mask_as.")
    mask_as: int = option(0, "The code that replaces --mask_id.")

    def __post_init__(self) -> None:
        require_at_least(1, limit=self.limit)
        if not self.output and not self.grid:
            raise RequestError("`decode` needs --output, --grid or both")


def decode(settings: DecodeSettings, log: Callable[[str], None]) -> tuple[int, tuple[int, ...]]:
    """Returns the number of pictures decoded, and their height and width."""
    store = Store(settings.output) if settings.output else None
    grid = sheet.Sheet(settings.grid) if settings.grid else None
    earlier = _earlier_pictures(store) if store else set()
    is_array = settings.input.lower().endswith(".npy")
    tokenizer, frames = _from_array(settings) if is_array else _from_dataset(settings, log)
    first, count = [], 0
    try:
        for name, codes in itertools.islice(frames, None if store else _SHEET_PICTURES):
            picture = tokenizer.decode(codes, mask_id=settings.mask_id, mask_as=settings.mask_as)
            count += 1
            if store:
                if f"{name}.png" in earlier:
                    _require_ours(store, f"{name}.png")
                store.write(f"{name}.png", sheet.png(picture))
            if count <= _SHEET_PICTURES:
                first.append(picture)
            if not count % 1000:
                log(f"{count:,} pictures so far.")
    finally:
        if store:
            store.sweep()
    if not count:
        raise RequestError(f"{settings.input} holds no codes")
    if grid:
        grid.save(first)
    return count, first[0].shape[:2]


def _earlier_pictures(store: Store) -> set[str]:
    """Looks at a few of them, so that someone's own folder is refused before any work."""
    store.require_writable()
    names = sorted(name for name in store.names() if not name.startswith("."))
    for name in (*(name for name in names if not name.endswith(".png")), *names[:: 1 + len(names) // 100]):
        _require_ours(store, name)
    return set(names)


def _require_ours(store: Store, name: str) -> None:
    if not name.endswith(".png") or not sheet.is_ours(store.read(name) or b""):
        raise RequestError(f"{store.url} already holds other files ({name}); choose an empty or new --output")


def _each_frame(name: str, codes: np.ndarray, axes: list[str]) -> Frames:
    for place in np.ndindex(codes.shape[: len(axes)]):
        yield name + "".join(f"_{axis}{at:03d}" for axis, at in zip(axes, place, strict=True)), codes[place]


def _from_dataset(settings: DecodeSettings, log: Callable[[str], None]) -> tuple[Tokenizer, Frames]:
    dataset = open_dataset(settings.input, allow_unfinished=True)
    if not len(dataset):
        raise RequestError(f"{settings.input} holds no records")
    if not dataset.manifest["complete"]:
        log(f"warning: {describe_unfinished(settings.input, dataset.manifest)}.")
    model = dataset.manifest["model"]
    size = tuple(side * model["stride"] for side in model["frame_shape"][:2])
    if settings.pixel_range not in (None, model["pixel_range"]) or (
        settings.resolution and parse_resolution(settings.resolution) != size
    ):
        raise RequestError("a dataset knows its own --pixel_range and --resolution; they are for .npy files")
    names = [name for name, field in dataset.manifest["fields"].items() if field.get("role") == "codes"]
    stems = {name: re.sub("_(codes|moments)$", "", name) for name in names}
    stems = stems if len(set(stems.values())) == len(names) else {name: name for name in names}
    parts = safe_names(stems.values())

    def frames() -> Frames:
        for number, record in enumerate(itertools.islice(dataset, settings.limit)):
            for name in (name for name in names if record[name] is not None):
                axes = ["view"] * len(model["view_shape"])
                axes += ["frame"] * (record[name].ndim - len(axes) - len(model["frame_shape"]))
                field = f"_{parts[stems[name]]}" * (len(names) > 1)
                yield from _each_frame(f"{number:06d}{field}", record[name], axes)

    return dataset.tokenizer(settings.model, config=settings.model_config), frames()


def _from_array(settings: DecodeSettings) -> tuple[Tokenizer, Frames]:
    """The first axis counts records; two more before the grid are views and frames."""
    if settings.model is None:
        raise RequestError("a .npy file doesn't say which model made it; give --model")
    try:
        with streams.local_path(locations.normalise(settings.input), streams.Access()) as path:
            codes = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise RequestError(f"can't read {settings.input} as an array: {error}") from None
    tokenizer = load_tokenizer(settings.model, settings.pixel_range, config=settings.model_config)
    split = codes.ndim - (tokenizer.kind != "vq")
    places, channels = codes.shape[:split], codes.shape[split:]
    found = _grid_of(places, tokenizer, settings.resolution)
    if found is None or not codes.size:
        last = ", with their channels last" * (tokenizer.kind != "vq")
        raise RequestError(
            f"{settings.input}: can't tell the grid of codes of shape {list(codes.shape)}. They must be "
            f"[..., h, w] or [..., h * w]{last}; give --resolution=HxW, in pixels: {tokenizer.stride} "
            "to a code"
        )
    leading, grid = found
    records = codes.reshape(*(leading or (1,)), *grid, *channels)[: settings.limit]
    _require_valid(records, tokenizer, settings)
    inner = max(0, len(leading) - 1)
    axes = ["view", "frame"][2 - inner :] if inner <= 2 else ["axis"] * inner
    each = (_each_frame(f"{number:06d}", record, axes) for number, record in enumerate(records))
    return tokenizer, itertools.chain.from_iterable(each)


def _grid_of(
    places: tuple[int, ...], tokenizer: Tokenizer, resolution: str | None
) -> tuple[tuple[int, ...], tuple[int, int]] | None:
    """The leading axes and the grid. None rather than a guess that may be wrong."""
    if not places:
        return None
    if resolution:
        height, width = parse_resolution(resolution)
        if height % tokenizer.stride or width % tokenizer.stride:
            raise RequestError(
                f"--resolution={resolution}: {tokenizer.name} needs multiples of {tokenizer.stride}"
            )
        grid = (height // tokenizer.stride, width // tokenizer.stride)
        if places[-2:] == grid:
            return places[:-2], grid
        return (places[:-1], grid) if places[-1] == math.prod(grid) else None
    side = math.isqrt(places[-1])
    is_usual = places[-1] == (tokenizer.resolution // tokenizer.stride) ** 2
    if not is_usual and len(places) > 1 and places[-1] == places[-2]:
        return places[:-2], (places[-1], places[-1])
    may_be_flat = side**2 == places[-1] >= _LEAST_FLAT and (len(places) < 3 or places[-2] in _VIEW_COUNTS)
    return (places[:-1], (side, side)) if is_usual or (may_be_flat and tokenizer.kind != "pixels") else None


def _require_valid(records: np.ndarray, tokenizer: Tokenizer, settings: DecodeSettings) -> None:
    """Finds a bad code before any picture is written. The tokenizer says what is wrong with it."""
    if records.dtype.kind not in "iuf":
        raise RequestError(f"{settings.input} holds {records.dtype}, which can't be codes")
    for number, record in enumerate(records):
        if tokenizer.kind == "kl":
            wrong = ~np.isfinite(record)
        else:
            wrong = ((record < 0) | (record >= (tokenizer.codebook_size or 256))) & (
                record != settings.mask_id
            )
        try:
            if wrong.any():
                tokenizer.decode(record, mask_id=settings.mask_id, mask_as=settings.mask_as)
        except RequestError as error:
            hint = str(error).replace("as the mask id", "as --mask_id")
            raise RequestError(f"{settings.input}, record {number}: {hint}") from None
