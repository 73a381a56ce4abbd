"""Parquet files, streamed: neither a file nor a row group is ever held whole."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.sources.base import Unit, even_pieces
from jaxenc.sources.tables.table import ROWS_A_UNIT, Row, Table
from jaxenc.storage import streams

_BATCH_BYTES = 1 << 20
_MAX_PIECES = 100  # Of one row group, since each piece is reached by decoding the rows before it.


class Parquet(Table):
    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow.parquet

        url, access = self.input.url, self.context.access
        try:
            with streams.open_seekable(url, access) as file:
                yield pyarrow.parquet.ParquetFile(
                    file, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
                )
        except Exception:
            if cache := access.cache_for(url):
                cache.forget(url)
            raise

    def split(self, index: int) -> list[Unit]:
        try:
            with self._open() as file:
                groups = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
        except RequestError:
            raise
        except Exception:
            return [Unit(index, 0)]  # It fails when it is read, and waits there to be repaired.
        size, total, cuts = self.context.shard_size or ROWS_A_UNIT, sum(groups), [0]
        for start, rows in zip(itertools.accumulate([0, *groups]), groups, strict=False):
            if start + rows - cuts[-1] > size and start > cuts[-1]:
                cuts.append(start)
            cuts += [start + at for at, _ in even_pieces(rows, max(size, rows // _MAX_PIECES))[1:]]
        ranges = itertools.pairwise([*cuts, total])
        return [Unit(index, a, b if b < total else None, size=b - a) for a, b in ranges]

    def rows(self, unit: Unit) -> Iterator[Row]:
        with self._open() as file:
            at, stop = 0, file.metadata.num_rows if unit.stop is None else unit.stop
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                if at + group.num_rows <= unit.start:
                    at += group.num_rows
                    continue
                batch_size = min(1024, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
                for batch in file.iter_batches(batch_size, [number], use_threads=False):
                    wanted = batch[max(0, unit.start - at) : stop - at]
                    for cells in zip(*map(_cells, wanted.columns), strict=True):
                        yield dict(zip(batch.schema.names, cells, strict=True))
                    at += batch.num_rows
                    if at >= stop:
                        return


def _cells(column: Any) -> list[Any]:
    """Python values, except that lists of numbers are arrays of their own type."""
    from pyarrow import types

    kind = column.type
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind):
        return list(column.cast("string").to_pylist())
    if types.is_decimal(kind):
        floats = column.cast("float64").to_pylist()
        return list(map(_unrounded, floats, column.to_pylist())) if kind.precision > 15 else list(floats)
    if types.is_float16(kind):
        return list(column.cast("float64").to_pylist())
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        numbers = types.is_integer(kind.value_type) or types.is_floating(kind.value_type)
        if numbers and not column.flatten().null_count:
            return [cell.values.to_numpy().copy() if cell.is_valid else None for cell in column]
    return list(column.to_pylist())


def _unrounded(number: float | None, exact: Any) -> float | int | str | None:
    """Databases export long ids as decimals, and a float would change their last digits."""
    if number is None or abs(exact) <= 2**53:
        return number
    return int(exact) if exact == int(exact) else str(exact)
