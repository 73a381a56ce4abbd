"""Codes back to PNG files. They are named by record number, since keys may repeat or hold anything."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from typing import Literal

import numpy as np

from jaxenc.dataset import sheet
from jaxenc.dataset.reader import open_dataset
from jaxenc.errors import RequestError
from jaxenc.job.settings import require_at_least
from jaxenc.models.tokenizer import Tokenizer, load_tokenizer
from jaxenc.options import option, required
from jaxenc.storage import locations
from jaxenc.storage.store import Store
from jaxenc.transforms.geometry import parse_resolution

_SHEET_PICTURES = 64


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


def decode(settings: DecodeSettings) -> int:
    """Returns the number of pictures decoded."""
    store = Store(settings.output) if settings.output else None
    grid = sheet.Sheet(settings.grid) if settings.grid else None
    if store:
        _require_ours(store)
    tokenizer, frames = (_from_array if settings.input.lower().endswith(".npy") else _from_dataset)(settings)
    first, count = [], 0
    for name, codes in itertools.islice(frames, None if store else _SHEET_PICTURES):
        picture = tokenizer.decode(codes, mask_id=settings.mask_id, mask_as=settings.mask_as)
        count += 1
        if store:
            store.write(f"{name}.png", sheet.png(picture))
        if count <= _SHEET_PICTURES:
            first.append(picture)
    if not count:
        raise RequestError(f"{settings.input} holds no codes")
    if grid:
        grid.save(first)
    if store:
        store.sweep()
    return count


def _require_ours(store: Store) -> None:
    names = sorted(name for name in store.names() if not name.startswith("."))
    other = [name for name in names if not name.endswith(".png")]
    other = other or [
        name for name in names[:: 1 + len(names) // 100] if not sheet.is_ours(store.read(name) or b"")
    ]
    if other:
        raise RequestError(
            f"{store.url} already holds other files ({other[0]}); choose an empty or new --output"
        )


def _each_frame(name: str, codes: np.ndarray, axes: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    for place in np.ndindex(codes.shape[: len(axes)]):
        yield name + "".join(f"_{axis}{at:03d}" for axis, at in zip(axes, place, strict=True)), codes[place]


def _from_dataset(settings: DecodeSettings) -> tuple[Tokenizer, Iterator[tuple[str, np.ndarray]]]:
    if settings.pixel_range or settings.resolution:
        raise RequestError("a dataset knows its own --pixel_range and --resolution; they are for .npy files")
    dataset = open_dataset(settings.input, allow_unfinished=True)
    if not len(dataset):
        raise RequestError(f"{settings.input} holds no records")
    model = dataset.manifest["model"]
    names = [name for name, field in dataset.manifest["fields"].items() if field.get("role") == "codes"]

    def frames() -> Iterator[tuple[str, np.ndarray]]:
        for number, record in enumerate(itertools.islice(dataset, settings.limit)):
            for name in (name for name in names if record[name] is not None):
                axes = ["view"] * len(model["view_shape"])
                axes += ["frame"] * (record[name].ndim - len(axes) - len(model["frame_shape"]))
                field = "_" + re.sub(r"[^\w-]", "_", re.sub("_(codes|moments)$", "", name))
                yield from _each_frame(f"{number:06d}{field * (len(names) > 1)}", record[name], axes)

    return dataset.tokenizer(settings.model, config=settings.model_config), frames()


def _from_array(settings: DecodeSettings) -> tuple[Tokenizer, Iterator[tuple[str, np.ndarray]]]:
    if settings.model is None:
        raise RequestError("a .npy file doesn't say which model made it; give --model")
    try:
        codes = np.load(locations.normalise(settings.input), mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise RequestError(f"can't read {settings.input} as an array: {error}") from None
    tokenizer = load_tokenizer(settings.model, settings.pixel_range, config=settings.model_config)
    split = codes.ndim - (tokenizer.kind != "vq")
    places, channels = codes.shape[:split], codes.shape[split:]
    if settings.resolution:
        grid = tuple(side // tokenizer.stride for side in parse_resolution(settings.resolution))
    elif len(places) > 1 and places[-1] == places[-2]:
        grid = places[-2:]
    else:
        grid = (math.isqrt(places[-1] if places else 0),) * 2
    if places[-2:] != grid and (
        places[-1:] != (math.prod(grid),) or (grid[0] < 8 and not settings.resolution)
    ):
        raise RequestError(
            f"can't tell the grid of codes of shape {list(codes.shape)}; give --resolution=HxW in pixels"
        )
    leading = places[:-2] if places[-2:] == grid else places[:-1]
    records = codes.reshape(*(leading or (1,)), *grid, *channels)[: settings.limit]
    axes = (
        ["view", "frame"][max(0, 3 - len(leading)) :] if len(leading) < 4 else ["axis"] * (len(leading) - 1)
    )
    each = (_each_frame(f"{number:06d}", record, axes) for number, record in enumerate(records))
    return tokenizer, itertools.chain.from_iterable(each)
