"""ArrayRecord files: their names, and opening them so that damage can't pass for an empty file."""

from collections.abc import Iterator
from typing import Any

from array_record.python import array_record_module

from jaxenc.errors import UnitError

_READ_AHEAD = 16


def shard_name(index: int, count: int) -> str:
    digits = max(5, len(str(count)))
    return f"jaxenc-train.array_record-{index:0{digits}d}-of-{count:0{digits}d}"


def is_shard_name(name: str) -> bool:
    return name.startswith("jaxenc-train.array_record-")


def open_writer(path: str) -> Any:
    return array_record_module.ArrayRecordWriter(path, "group_size:1,uncompressed,max_parallelism:1")


def open_reader(path: str, expected: int | None = None) -> Any:
    """A reader tuned for single records; it starts no threads, so it survives a fork."""
    options = "readahead_buffer_size:0,max_parallelism:0"
    reader = array_record_module.ArrayRecordReader(path, options, file_reader_buffer_size=4096)
    if not reader.ok():
        raise UnitError("the file is missing, cut short or not an ArrayRecord")
    if expected is not None and reader.num_records() != expected:
        raise UnitError(f"the file holds {reader.num_records()} records, not {expected}")
    return reader


def read_all(path: str, expected: int | None = None) -> Iterator[bytes]:
    reader = open_reader(path, expected)
    try:
        count = reader.num_records()
        for start in range(0, count, _READ_AHEAD):
            found = reader.read(start, min(start + _READ_AHEAD, count))
            if not all(found):  # ArrayRecord gives empty records, and no error.
                raise UnitError("the file was cut short while it was open")
            yield from found
    except RuntimeError as error:
        raise UnitError(f"a record is damaged: {error}") from None
