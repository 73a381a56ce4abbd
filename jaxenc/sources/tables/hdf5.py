"""HDF5, as `export` writes it: each dataset at the top of the file is a column, read a few rows at a time.

`NAME_index_list` cuts up arrays that lie end to end, as `start_index_list` does clips. `NAME_present` marks
the rows that have a value.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.sources.base import Unit, is_damage
from jaxenc.sources.sample import MAX_MEMBER_BYTES
from jaxenc.sources.tables.table import Reading, Row, Table
from jaxenc.storage import streams

_BATCH_BYTES, _BATCH_ROWS = 1 << 20, 1024
_CLIPS_INDEX = "start_index_list"


@dataclasses.dataclass(frozen=True)
class Hdf5Reading(Reading):
    has_clips: bool
    """Whether `--encoded_field` names the dataset that `start_index_list` cuts up."""


class _Column(NamedTuple):
    values: Any
    bounds: Any
    """Each row's start and excluded end in `values`; or None, where those have a row each."""
    present: Any

    @property
    def rows(self) -> Any:
        return self.values if self.bounds is None else self.bounds

    def cells(self, start: int, stop: int) -> Iterator[Any]:
        """A cell that can't be read is a ValueError, which is given and not raised."""
        block = self.rows[start:stop]
        if self.bounds is not None:
            cells: Any = map(self._stretch, block.tolist())
        elif block.dtype.kind in "OS":
            cells = map(_decoded, block.tolist())
        else:
            cells = block.tolist() if block.ndim == 1 else block
        present = [True] * len(block) if self.present is None else self.present[start:stop].tolist()
        return (cell if is_there else None for cell, is_there in zip(cells, present, strict=True))

    def _stretch(self, bounds: list[int]) -> Any:
        start, stop = bounds
        if not 0 <= start <= stop <= len(self.values):
            return ValueError(f"runs from {start} to {stop}, and its dataset ends at {len(self.values)}")
        if (stop - start) * _row_bytes(self.values) > MAX_MEMBER_BYTES:
            return ValueError(f"is over the limit of {MAX_MEMBER_BYTES:,} bytes")
        return self.values[start:stop]


class Hdf5(Table):
    details_type = Hdf5Reading

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[dict[str, _Column], _Column, list[str]]]:
        """The columns, that of the codes, and the names of what else the file holds."""
        try:
            import h5py
        except ImportError:
            raise RequestError(
                f"{self.input.name} needs h5py: install jaxenc with its [hdf5] extra"
            ) from None
        with streams.open_seekable(self.input.url, self.context.access) as raw, h5py.File(raw) as file:
            # A link, or a virtual or external dataset, would read other files than the input.
            linked = {it: file[it] for it in file if isinstance(file.get(it, getlink=True), h5py.HardLink)}
            datasets = {
                name: it
                for name, it in linked.items()
                if isinstance(it, h5py.Dataset) and it.shape and not it.is_virtual and not it.external
                if it.dtype.kind in "biuf" or h5py.check_string_dtype(it.dtype)
            }
            field = self.context.encoded_field or ""
            columns = _columns(datasets, clips=_name_of_clips(datasets, field))
            if field not in columns:
                raise RequestError(
                    f"--encoded_field must name the dataset of {self.input.name} that holds its codes; "
                    f"at its top it has {', '.join(columns) or 'none'}"
                )
            yield columns, columns[field], [name for name in file if name not in datasets]

    def split(self, index: int) -> list[Unit]:
        try:
            return super().split(index)
        except OSError as error:
            if not is_damage(error):
                raise
            return [Unit(index, 0)]  # It fails when it is read, and waits there to be repaired.

    def scan(self) -> tuple[int, Hdf5Reading]:
        with self._open() as (columns, codes, others):
            count = len(codes.rows)
            others += [name for name, column in columns.items() if len(column.rows) != count]
            has_clips = codes.bounds is not None and codes.bounds.name == f"/{_CLIPS_INDEX}"
        remark = f"left out what has no plain row for each sample: {', '.join(others[:10])}"
        return count, Hdf5Reading(has_clips, remarks={"hdf5_left_out": remark} if others else {})

    def all_rows(self, reading: Any) -> Iterator[Row]:
        return self.rows(Unit(0, 0))

    def rows(self, unit: Unit) -> Iterator[Row]:
        with self._open() as (columns, codes, _):
            count = len(codes.rows)
            columns = {name: column for name, column in columns.items() if len(column.rows) == count}
            each = sum(_row_bytes(column.rows) for column in columns.values())
            size, stop = min(_BATCH_ROWS, 1 + _BATCH_BYTES // max(1, each)), min(count, unit.stop or count)
            for start in range(unit.start, stop, size):
                blocks = (column.cells(start, min(start + size, stop)) for column in columns.values())
                for cells in zip(*blocks, strict=True):
                    row = dict(zip(columns, cells, strict=True))
                    faults = (f"{name} {it}" for name, it in row.items() if isinstance(it, ValueError))
                    yield next(faults, None) or row


def _name_of_clips(datasets: dict[str, Any], field: str) -> str:
    """Of the dataset that `start_index_list` cuts up. Only our own export states it."""
    usual = "video" if "video" in datasets and datasets["video"].ndim > 1 else field
    return str(datasets[_CLIPS_INDEX].attrs.get("of", usual)) if _CLIPS_INDEX in datasets else usual


def _columns(datasets: dict[str, Any], clips: str) -> dict[str, _Column]:
    columns, companions = {}, set()
    for name, values in datasets.items():
        index = _CLIPS_INDEX if name == clips and _CLIPS_INDEX in datasets else f"{name}_index_list"
        column = _Column(values, datasets.get(index), datasets.get(f"{name}_present"))
        if column.bounds is not None and (
            column.bounds.shape[1:] != (2,) or column.bounds.dtype.kind not in "iu"
        ):
            raise RequestError(f"{index} must hold a start and an end for each row, as integers")
        if column.present is not None and (column.present.shape, column.present.dtype) != (
            column.rows.shape[:1],
            bool,
        ):
            column = column._replace(present=None)  # It is a column of its own.
        columns[name] = column
        companions |= {index, *([] if column.present is None else [f"{name}_present"])}
    return {name: column for name, column in columns.items() if name not in companions}


def _row_bytes(dataset: Any) -> int:
    return int(math.prod(dataset.shape[1:]) * np.dtype(dataset.dtype).itemsize)


def _decoded(cell: Any) -> Any:
    try:
        return list(map(bytes.decode, cell)) if isinstance(cell, list) else cell.decode()
    except (UnicodeDecodeError, TypeError):
        return ValueError("isn't UTF-8 text, or a list of it")
