"""Codes back to PNG or MP4 files. They are named by record number, since keys may repeat or hold anything."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxenc import progress
from jaxenc.dataset.fields import caption_field, job_settings, safe_names
from jaxenc.dataset.reader import describe_unfinished, open_dataset
from jaxenc.errors import RequestError
from jaxenc.format.specs import TIME, Spec
from jaxenc.inspect import exported, files, npy_codes, sheet, tiles
from jaxenc.models.tokenizer import Tokenizer, load_tokenizer
from jaxenc.options import option, require_at_least, required
from jaxenc.progress import Log
from jaxenc.storage import failures
from jaxenc.storage.store import Store
from jaxenc.transforms.geometry import parse_resolution
from jaxenc.wording import counted

_SHEET_PICTURES, _SHEET_FRAMES = 64, 8
_FILE_ENDINGS = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif", ".png", ".jpg", ".jpeg", ".webp")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeSettings:
    input: str = required("An encoded dataset, a .npy file of codes or latents, or an edm2 or repa export.")
    output: str | None = option(
        None, "A folder for the PNG or MP4 files; or NAME.mp4, for one record's clip."
    )
    grid: str | None = option(None, "A PNG file for a sheet of the first records, up to about 64 pictures.")
    limit: int | None = option(None, "Decode only the first N records.")
    clip_format: Literal["png", "mp4"] = option("png", "Write a clip frame by frame, or as a playable file.")
    fps: float | None = option(None, "The MP4 files' frames a second. By default the record's own, or 16.")
    model: str | None = option(None, "For a .npy file, or if the dataset's own model has moved.")
    model_config: str | None = option(None, "The model's config file, if it isn't beside the weights.")
    pixel_range: Literal["unit", "signed"] | None = option(None, "For a .npy file. By default the model's.")
    resolution: str | None = option(None, "For a .npy file whose pictures aren't square: HxW in pixels.")
    channel_axis: int | None = option(None, "For a .npy file whose shape leaves it open: 1 for [n, c, h, w].")
    latents: Literal["raw", "normalized"] | None = option(
        None, "For a .npy file of latents: as the autoencoder gives them, or as a diffusion model does."
    )
    mask_id: int | None = option(None, "A code that stands for a mask. It is decoded as --mask_as.")
    mask_as: int = option(0, "The code that replaces --mask_id.")

    def __post_init__(self) -> None:
        require_at_least(1, limit=self.limit)
        if not self.output and not self.grid:
            raise RequestError("`decode` needs --output, --grid or both")
        if self.clip_format == "mp4" and not self.output:
            raise RequestError("--clip_format=mp4 needs --output")
        if self.file_ending not in (None, ".mp4"):
            raise RequestError(
                f"--output={self.output} looks like a file. Give a folder, or NAME.mp4 for one clip; "
                "--grid=NAME.png writes one sheet"
            )
        if self.fps is not None and (not self.writes_movies or not 0.01 <= self.fps <= 1000):
            raise RequestError(f"--fps={self.fps:g}: it is for --clip_format=mp4, and from 0.01 to 1000")

    @property
    def file_ending(self) -> str | None:
        """None if `output` is a folder, or will be."""
        ending = os.path.splitext(self.output or "")[1].lower()
        return ending if ending in _FILE_ENDINGS and not os.path.isdir(self.output or "") else None

    @property
    def writes_movies(self) -> bool:
        return self.clip_format == "mp4" or self.file_ending == ".mp4"


class Encoded(NamedTuple):
    """A record of a dataset, or of a .npy file."""

    number: int
    views: Sequence[tiles.View]
    values: Mapping[str, Any] = {}
    specs: Mapping[str, Spec] = {}


class DecodeInput(NamedTuple):
    tokenizer: Tokenizer
    records: Iterator[Encoded]
    total: int
    """The records that `--limit` leaves."""
    file_names: Mapping[str, str] = {}
    """By field, its part in a file's name. It is empty if there is only one field."""
    caption_field: str | None = None


class _Output:
    """A folder, or one MP4 file in which a record's views and pictures play side by side."""

    def __init__(self, url: str, settings: DecodeSettings, log: Log) -> None:
        self._settings, self._log_once, self.movies = settings, functools.cache(log), 0
        self._file = files.OutputFile(url, f"--output={url}") if settings.file_ending else None
        self._clips: list[np.ndarray] = []
        if self._file is None:
            self._store = Store(url)
            self._store.require_writable()
            names = sorted(name for name in self._store.names() if not name.startswith("."))
            # A few are read now, so that someone's own folder is refused before any work.
            strange = [name for name in names if not name.endswith((".png", ".mp4"))]
            for name in (*strange, *names[:: 1 + len(names) // 100]):
                self._require_ours(name)
            self._earlier = set(names)

    def write(self, name: str, record: Encoded, view: tiles.View, frames: np.ndarray) -> None:
        if self._file:
            self._clips.append(frames)
            if view is record.views[-1]:
                self._file.write(self._movie(tiles.side_by_side(self._clips), record))
        elif not view.is_clip:
            self._put(f"{name}.png", files.png(frames[0]))
        elif self._settings.writes_movies:
            self._put(f"{name}.mp4", self._movie(frames, record))
        else:
            for number, frame in enumerate(frames):
                self._put(f"{name}_frame{number:03d}.png", files.png(frame))

    def close(self) -> None:
        if self._file is None:
            self._store.sweep()

    def _movie(self, frames: np.ndarray, record: Encoded) -> bytes:
        self.movies += 1
        if not (fps := self._settings.fps or files.rate_of(record.values)):
            self._log_once(f"The clips' rate isn't stored, so they play at --fps={files.DEFAULT_FPS:g}.")
        return files.mp4(frames, fps or files.DEFAULT_FPS)

    def _put(self, name: str, data: bytes) -> None:
        if name in self._earlier:
            self._require_ours(name)
        self._store.write(name, data)

    def _require_ours(self, name: str) -> None:
        if not name.endswith((".png", ".mp4")) or not files.is_ours(self._store.read(name) or b""):
            raise RequestError(
                f"{self._store.url} already holds other files ({name}); choose an empty or new --output"
            )


def decode(settings: DecodeSettings, log: Log) -> str:
    """Returns a sentence on what was written."""
    if settings.writes_movies:
        files.require_av()
    with failures.denial_is_a_request_error():
        output = _Output(settings.output, settings, log) if settings.output else None
        grid = sheet.sheet_file(settings.grid) if settings.grid else None
        export = exported.export_at(settings.input)
    progress.phase("loading the model")
    if export:
        source = _from_export(settings, export)
    else:
        source = (_from_array if _is_array(settings.input) else _from_dataset)(settings, log)
    rows: list[sheet.Row] = []
    pictures, sizes, room = 0, set(), _SHEET_PICTURES if grid else 0
    total = source.total if output else min(source.total, _SHEET_PICTURES)
    try:
        for record in source.records:
            progress.phase("decoding", record.number / total, counted(record.number, "record"))
            if settings.file_ending:
                _require_one_clip(settings, source, record)
            shown = []
            for view in record.views:
                frames = view.decoded(source.tokenizer, mask_id=settings.mask_id, mask_as=settings.mask_as)
                pictures += len(frames)
                sizes.add(frames.shape[1:3])
                if room > 0:
                    shown += tiles.frame_tiles(view, frames, _SHEET_FRAMES // len(record.views))
                if output:
                    output.write(_file_name(source, record, view), record, view, frames)
            if shown:
                rows.append(_row(record, shown, source.caption_field))
                room -= len(shown)
            if not output and room <= 0:
                break
    finally:
        if output:
            output.close()
    if not pictures:
        raise RequestError(f"{settings.input} holds no codes")
    if grid:
        grid.write(sheet.sheet_png(rows))
    what = f"in {len(sizes)} sizes" if len(sizes) > 1 else "of {}x{}".format(*sizes.pop())
    if output and output.movies:
        what += f", and wrote {counted(output.movies, 'clip')} as MP4"
    elif settings.clip_format == "mp4":
        log("warning: --clip_format=mp4 had no effect: these are all stills.")
    places = " and ".join(filter(None, (settings.output, settings.grid)))
    return f"Decoded {counted(pictures, 'picture')} {what}: see {places}."


def _row(record: Encoded, pictures: list[tiles.Tile], caption: str | None) -> sheet.Row:
    shown = [*pictures, *tiles.unencoded_tiles(record.values, record.specs)]
    if len(shown) == 1:
        shown = [shown[0]._replace(label="")]
    title = f"{record.number}: {record.values['key']}" if record.values else str(record.number)
    return sheet.Row(title, record.values.get(caption) if caption else None, shown)


def _from_dataset(settings: DecodeSettings, log: Log) -> DecodeInput:
    if os.path.isfile(settings.input):
        raise RequestError(
            f"{settings.input} is a file, but no .npy. Save its codes or latents with numpy.save; or give "
            "the folder that `jaxenc encode` wrote"
        )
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
    if settings.latents or settings.channel_axis is not None:
        raise RequestError("a dataset knows its own layout; --latents and --channel_axis are for .npy files")
    fields = dataset.manifest["fields"]
    stems = {name: tiles.picture_name(name) for name, field in fields.items() if field.get("role") == "codes"}
    stems = stems if len(set(stems.values())) == len(stems) else {name: name for name in stems}
    parts = safe_names(stems.values())

    def each() -> Iterator[Encoded]:
        for number, record in enumerate(itertools.islice(dataset, settings.limit)):
            specs = tiles.specs_in(record, dataset.manifest)
            yield Encoded(number, list(tiles.encoded_views(record, specs)), record, specs)

    return DecodeInput(
        dataset.tokenizer(settings.model, config=settings.model_config),
        each(),
        min(len(dataset), settings.limit or len(dataset)),
        {name: parts[stem] for name, stem in stems.items() if len(stems) > 1},
        caption_field(fields, job_settings(dataset.manifest)),
    )


def _from_array(settings: DecodeSettings, log: Log) -> DecodeInput:
    if settings.model is None:
        raise RequestError("a .npy file doesn't say which model made it; give --model")
    codes = npy_codes.open_codes(settings.input)
    tokenizer = load_tokenizer(settings.model, settings.pixel_range, config=settings.model_config)
    records, axes = npy_codes.as_records(
        codes, settings.input, tokenizer, settings.resolution, settings.channel_axis
    )
    unscaled = npy_codes.unscaling(records, settings.input, tokenizer, settings.latents)
    if tokenizer.causal and TIME not in axes:
        log(f"Taking these for {counted(len(records), 'still')}. Clips are [records, t, h, w, c].")
    records = records[: settings.limit]
    npy_codes.require_valid(records, settings.input, tokenizer, settings.mask_id, settings.mask_as)
    each = (
        Encoded(number, list(tiles.views_of("", unscaled(it), axes))) for number, it in enumerate(records)
    )
    return DecodeInput(tokenizer, each, len(records))


def _from_export(settings: DecodeSettings, export: exported.Exported) -> DecodeInput:
    if settings.model is None:
        raise RequestError("an export doesn't name the model that made it; give --model")
    if settings.latents == "normalized" or settings.channel_axis not in (None, 0, -3):
        raise RequestError(
            f"{settings.input} is raw, with its channels first; drop --latents and --channel_axis"
        )
    pixel_range = settings.pixel_range or export.model["pixel_range"]
    tokenizer = load_tokenizer(settings.model, pixel_range, config=settings.model_config)
    export.require_same(tokenizer)
    rows, total = (
        (iter([(settings.input, {})]), 1) if _is_array(settings.input) else (export.rows(), export.total)
    )

    def each() -> Iterator[Encoded]:
        for number, (url, fields) in enumerate(itertools.islice(rows, settings.limit)):
            (record,), axes = npy_codes.as_records(
                npy_codes.open_codes(url), url, tokenizer, settings.resolution, 0
            )
            yield Encoded(number, list(tiles.views_of("", record, axes)), fields)

    return DecodeInput(
        tokenizer, each(), min(total, settings.limit or total), caption_field=export.caption_field
    )


def _is_array(url: str) -> bool:
    return url.lower().endswith(".npy")


def _file_name(source: DecodeInput, record: Encoded, view: tiles.View) -> str:
    """Less its extension."""
    field = [source.file_names[view.field]] if source.file_names else []
    return "_".join([f"{record.number:06d}", *field, *(f"{axis}{at:03d}" for axis, at in view.place)])


def _require_one_clip(settings: DecodeSettings, source: DecodeInput, record: Encoded) -> None:
    if not any(view.is_clip for view in record.views):
        raise RequestError(
            f"--output={settings.output} holds a clip, and record {record.number} is a still. Give a folder "
            "as --output, or --grid=NAME.png for one sheet"
        )
    if source.total > 1:
        raise RequestError(
            f"--output={settings.output} holds one record's clip, and there are {source.total:,} records. "
            "Add --limit=1, or give a folder as --output with --clip_format=mp4"
        )
