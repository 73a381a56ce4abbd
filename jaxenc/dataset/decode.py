"""Codes back to PNG or MP4 files. They are named by record number, since keys may repeat or hold anything."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxenc.dataset import movie, npy_codes, sheet
from jaxenc.dataset.checks import safe_names
from jaxenc.dataset.reader import describe_unfinished, open_dataset
from jaxenc.errors import RequestError
from jaxenc.format.specs import HEIGHT, PICTURE_ROLES, TIME, specs_of
from jaxenc.models.tokenizer import Tokenizer, load_tokenizer
from jaxenc.options import option, require_at_least, required
from jaxenc.storage import failures
from jaxenc.storage.store import Store
from jaxenc.transforms.geometry import parse_resolution
from jaxenc.wording import counted

_SHEET_PICTURES = 64
_LINE_PICTURES = 1000
_IS_OURS = {"png": sheet.is_ours, "mp4": movie.is_ours}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeSettings:
    input: str = required("An encoded dataset, or a .npy file of codes.")
    output: str | None = option(None, "A folder for the PNG or MP4 files.")
    grid: str | None = option(None, "A PNG file for a sheet of the first 64 pictures.")
    limit: int | None = option(None, "Decode only the first N records.")
    clip_format: Literal["png", "mp4"] = option("png", "Write a clip frame by frame, or as a playable file.")
    fps: float | None = option(None, "The MP4 files' frames a second. By default the record's own, or 16.")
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
        if self.clip_format == "mp4" and not self.output:
            raise RequestError("--clip_format=mp4 needs --output")
        if self.fps is not None and (self.clip_format != "mp4" or not 0.01 <= self.fps <= 1000):
            raise RequestError(f"--fps={self.fps:g}: it is for --clip_format=mp4, and from 0.01 to 1000")


class Encoded(NamedTuple):
    """One view of a still or a clip."""

    name: str
    """Its file's, less the extension."""
    codes: np.ndarray
    is_clip: bool
    fps: float | None


@dataclasses.dataclass
class Decoded:
    pictures: int = 0
    """Stills and frames."""
    movies: int = 0
    sizes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)


def decode(settings: DecodeSettings, log: Callable[[str], None]) -> Decoded:
    if settings.clip_format == "mp4":
        movie.require_av()
    with failures.denial_is_a_request_error():
        folder = _Folder(settings, log) if settings.output else None
        grid = sheet.Sheet(settings.grid) if settings.grid else None
    is_array = settings.input.lower().endswith(".npy")
    tokenizer, encoded = _from_array(settings, log) if is_array else _from_dataset(settings, log)
    first: list[np.ndarray] = []
    done = Decoded()
    try:
        for one in encoded:
            decoder = tokenizer.decode_video if one.is_clip else tokenizer.decode
            pixels = decoder(one.codes, mask_id=settings.mask_id, mask_as=settings.mask_as)
            frames = pixels if one.is_clip else pixels[None]
            first += map(np.copy, frames[: _SHEET_PICTURES - len(first)])
            done.sizes.add(frames.shape[1:3])
            if folder:
                folder.write(one, frames)
                done.movies, before = folder.movies, done.pictures
                done.pictures += len(frames)
                if before // _LINE_PICTURES < done.pictures // _LINE_PICTURES:
                    log(f"{done.pictures:,} pictures so far.")
            else:
                done.pictures = len(first)
                if len(first) == _SHEET_PICTURES:
                    break
    finally:
        if folder:
            folder.store.sweep()
    if not first:
        raise RequestError(f"{settings.input} holds no codes")
    if settings.clip_format == "mp4" and not done.movies:
        log("warning: --clip_format=mp4 had no effect: these are all stills.")
    if grid:
        grid.save(first)
    return done


class _Folder:
    """`--output`. Only files that an earlier `decode` wrote are replaced."""

    def __init__(self, settings: DecodeSettings, log: Callable[[str], None]) -> None:
        self.store, self._settings, self._log = Store(settings.output or ""), settings, log
        self.movies, self._has_guessed = 0, False
        self.store.require_writable()
        names = sorted(name for name in self.store.names() if not name.startswith("."))
        # A few are read now, so that someone's own folder is refused before any work.
        strange = [name for name in names if name.rpartition(".")[2] not in _IS_OURS]
        for name in (*strange, *names[:: 1 + len(names) // 100]):
            self._require_ours(name)
        self._earlier = set(names)

    def write(self, encoded: Encoded, frames: np.ndarray) -> None:
        if not encoded.is_clip:
            self._put(f"{encoded.name}.png", sheet.png(frames[0]))
        elif self._settings.clip_format == "png":
            for number, frame in enumerate(frames):
                self._put(f"{encoded.name}_frame{number:03d}.png", sheet.png(frame))
        else:
            fps = self._settings.fps or encoded.fps
            if fps is None and not self._has_guessed:
                self._has_guessed = True
                self._log(f"The clips' rate isn't stored, so they play at --fps={movie.DEFAULT_FPS:g}.")
            self._put(f"{encoded.name}.mp4", movie.mp4(frames, fps or movie.DEFAULT_FPS))
            self.movies += 1

    def _put(self, name: str, data: bytes) -> None:
        if name in self._earlier:
            self._require_ours(name)
        self.store.write(name, data)

    def _require_ours(self, name: str) -> None:
        is_ours = _IS_OURS.get(name.rpartition(".")[2])
        if is_ours is None or not is_ours(self.store.read(name) or b""):
            raise RequestError(
                f"{self.store.url} already holds other files ({name}); choose an empty or new --output"
            )


def _each_view(name: str, codes: np.ndarray, axes: tuple[str, ...], fps: float | None) -> Iterator[Encoded]:
    outer = axes[: axes.index(TIME if TIME in axes else HEIGHT)]
    for place in np.ndindex(codes.shape[: len(outer)]):
        suffix = "".join(f"_{axis or 'axis'}{at:03d}" for axis, at in zip(outer, place, strict=True))
        yield Encoded(name + suffix, codes[place], TIME in axes, fps)


def _from_dataset(
    settings: DecodeSettings, log: Callable[[str], None]
) -> tuple[Tokenizer, Iterator[Encoded]]:
    dataset = open_dataset(settings.input, allow_unfinished=True)
    if not len(dataset):
        raise RequestError(f"{settings.input} holds no records")
    if not dataset.manifest["complete"]:
        log(f"warning: {describe_unfinished(settings.input, dataset.manifest)}.")
    model = dataset.manifest["model"]
    size = tuple(side and side * model["stride"] for side in model["frame_shape"][:2])
    if settings.pixel_range not in (None, model["pixel_range"]) or (
        settings.resolution and parse_resolution(settings.resolution) != size
    ):
        raise RequestError("a dataset knows its own --pixel_range and --resolution; they are for .npy files")
    specs = {name: spec for name, spec in specs_of(dataset.manifest).items() if spec.role in PICTURE_ROLES}
    stems = {name: re.sub("_(codes|moments)$", "", name) for name in specs}
    stems = stems if len(set(stems.values())) == len(specs) else {name: name for name in specs}
    parts = safe_names(stems.values())

    def each() -> Iterator[Encoded]:
        for number, record in enumerate(itertools.islice(dataset, settings.limit)):
            for name, spec in specs.items():
                if record[name] is not None:
                    field = f"_{parts[stems[name]]}" if len(specs) > 1 else ""
                    yield from _each_view(
                        f"{number:06d}{field}", record[name], spec.axes, movie.rate_of(record)
                    )

    return dataset.tokenizer(settings.model, config=settings.model_config), each()


def _from_array(settings: DecodeSettings, log: Callable[[str], None]) -> tuple[Tokenizer, Iterator[Encoded]]:
    if settings.model is None:
        raise RequestError("a .npy file doesn't say which model made it; give --model")
    codes = npy_codes.open_codes(settings.input)
    tokenizer = load_tokenizer(settings.model, settings.pixel_range, config=settings.model_config)
    records, axes = npy_codes.as_records(codes, settings.input, tokenizer, settings.resolution)
    if tokenizer.causal and TIME not in axes:
        log(f"Taking these for {counted(len(records), 'still')}. Clips are [records, t, h, w, c].")
    records = records[: settings.limit]
    npy_codes.require_valid(records, settings.input, tokenizer, settings.mask_id, settings.mask_as)
    each = (_each_view(f"{number:06d}", record, axes, None) for number, record in enumerate(records))
    return tokenizer, itertools.chain.from_iterable(each)
