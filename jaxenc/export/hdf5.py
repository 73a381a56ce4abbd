"""HDF5, as discrete-interpolants reads it: `indice` and `cls_id`, or `video` and `start_index_list`."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from jaxenc.dataset.fields import without_axis
from jaxenc.errors import RequestError
from jaxenc.export import checks
from jaxenc.export.export import Export, json_text, npy_bytes
from jaxenc.export.rows import Rows
from jaxenc.format.specs import TIME
from jaxenc.job import signals

_SCALARS = {"int": np.int64, "float": np.float64, "bool": np.bool_}
_CHUNK_BYTES = 1 << 16
_COMPANIONS = ("present", "index_list")


def check(export: Export) -> Iterator[str]:
    yield from checks.large_codebook(export, "discrete-interpolants", "mask id")
    yield from checks.label_type(export, "there is no cls_id")
    if export.renamed.get("label", "cls_id") == "cls_id":
        remedy = "give --rename=label=label, which adds label_present"
        checks.require_all_labels(export, "their cls_id would be a class that they aren't of", remedy)


def write(export: Export, rows: Rows, path: str) -> None:
    main, fields = export.main_codes, export.fields
    is_video = main is not None and TIME in export.specs[main].axes
    usual = {main: "video" if is_video else "indice", export.segmentation: "segmasks", export.label: "cls_id"}
    beside = [f"{name}_{end}" for name in ("start", *export.names(usual).values()) for end in _COMPANIONS]
    names = export.names(usual, reserved=beside)
    with _create(path) as (file, raise_if_failed):
        for group in export.groups(rows):
            for name, new in names.items():
                values, field = [record[name] for record in group], fields[name]
                if export.absent(name) and field["type"] != "text":
                    _append(file, f"{new}_present", np.array([value is not None for value in values]))
                if name == main and is_video:
                    _append_clips(file, export, name, new, values)
                else:
                    _append_field(file, export, name, new, values)
                raise_if_failed()


def _append_clips(file: h5py.File, export: Export, name: str, new: str, values: list[Any]) -> None:
    spec = export.specs[name]
    blank = np.zeros((0, *without_axis(spec, TIME).shape), spec.dtype)
    clips = [blank if value is None else value for value in values]
    _append_joined(file, new, "start_index_list", [export.widened(name, clip, np.int32) for clip in clips])
    file["start_index_list"].attrs["of"] = new  # For an import, since `--rename` may have changed it.


def _append_field(file: h5py.File, export: Export, name: str, new: str, values: list[Any]) -> None:
    field = export.fields[name]
    kind, shape = field["type"], field.get("shape", ())
    if kind in _SCALARS:
        export.require_floats(name, values)
        dtype = np.int32 if new == "cls_id" and kind == "int" else _SCALARS[kind]
        try:
            _append(file, new, np.array([0 if value is None else value for value in values], dtype))
        except OverflowError:
            raise RequestError(
                f"{name} overflows cls_id's int32; export to a new --output with --rename={name}={name}"
            ) from None
    elif kind == "tensor" and None not in shape[1:]:
        blank = np.zeros([size or 0 for size in shape], field["dtype"])
        arrays = [export.widened(name, blank if value is None else value, np.int32) for value in values]
        if None in shape:
            _append_joined(file, new, f"{new}_index_list", arrays)
        else:
            _append(file, new, np.stack(arrays))
    elif kind in ("bytes", "tensor"):  # An array that varies in other ways is stored as a .npy file.
        blobs = [b"" if value is None else value if kind == "bytes" else npy_bytes(value) for value in values]
        _append_joined(file, new, f"{new}_index_list", [np.frombuffer(blob, np.uint8) for blob in blobs])
    else:
        texts = values if kind == "text" else map(json_text, values)
        encoded = [text.replace("\0", "\ufffd").encode() for text in texts]
        _append(file, new, np.array(encoded, h5py.string_dtype()))


def _append_joined(file: h5py.File, name: str, index: str, arrays: list[np.ndarray]) -> None:
    """Arrays end to end along their first axis, and the start and the excluded end of each."""
    lengths = np.array([len(array) for array in arrays])
    ends = np.cumsum(lengths) + (len(file[name]) if name in file else 0)
    _append(file, name, np.concatenate(arrays))
    _append(file, index, np.stack([ends - lengths, ends], axis=1))


def _append(file: h5py.File, name: str, rows: np.ndarray) -> None:
    if name not in file:
        each = [max(1, size) for size in rows.shape[1:]]
        chunks = (max(1, _CHUNK_BYTES // (rows.itemsize * int(np.prod(each)))), *each)
        limits = (None, *(size or None for size in rows.shape[1:]))
        file.create_dataset(name, (0, *rows.shape[1:]), rows.dtype, chunks=chunks, maxshape=limits)
    stored = file[name]
    stored.resize(len(stored) + len(rows), axis=0)
    if rows.size:
        stored[-len(rows) :] = rows


@contextlib.contextmanager
def _create(path: str) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Gives the file, and a function to call often, which raises after a failed write or Ctrl-C."""
    # KeyboardInterrupt inside the file object would be a failed write too.
    with signals.noting_stop() as stops, _DeferringFile(path) as raw:

        def check() -> None:
            if raw.error:
                raise raw.error
            if stops:
                raise KeyboardInterrupt

        with h5py.File(raw, "w") as file:
            yield file, check
        check()


class _DeferringFile(io.FileIO):
    """After a write has failed, as on a full disk, the HDF5 library can't close its file, and crashes.

    So the library is never told: this notes the error, which we raise between calls.
    """

    def __init__(self, path: str) -> None:
        super().__init__(path, "w+")
        self.error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []
        """What came after the error, by offset. The library may read it back before it closes the file."""

    def write(self, data: Any) -> int:
        start, whole = self.tell(), memoryview(data).cast("B")
        written = 0
        try:
            while self.error is None and written < len(whole):
                written += super().write(whole[written:])
        except OSError as error:
            self.error = error
        if self.error:
            self._unwritten.append((start, bytes(whole)))
            self.seek(start + len(whole))
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        start, target = self.tell(), memoryview(buffer).cast("B")
        found = super().readinto(target) or 0
        target[found:] = bytes(len(target) - found)
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(target), offset + len(data))
            if low < high:
                target[low - start : high - start] = data[low - offset : high - offset]
        return len(target)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0
