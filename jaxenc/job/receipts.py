"""Publishing a shard. A unit is finished when it has a receipt, and a finished shard never changes.

Two workers may finish one unit with different bytes, as when a URL answered only one of them. The
first shard to appear stands. Its receipt was drafted beforehand under its checksum, so that whoever
finds the shard can issue the right receipt, even if its writer was killed in between.
"""

import json
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxenc.errors import UnitError
from jaxenc.format.manifest import MANIFEST, PROGRESS
from jaxenc.storage.store import Store, checksum

SKIPPED = "skipped"
CHECKPOINTS = f"{PROGRESS}/checkpoints"
DRAFTS = f"{PROGRESS}/drafts"
RECEIPTS = f"{PROGRESS}/receipts"
_UNITS_A_FOLDER = 1000  # So that a worker lists only the receipts near its own share.


class Receipt(NamedTuple):
    unit: int
    input: str
    read: int
    """The samples that the input held. Each was written, filtered or skipped."""
    written: int
    filtered: int
    skipped: int
    bytes: int
    xxh128: str
    skips: str | None
    """The file that lists the skipped samples."""
    lost: str | None
    """Why the input's end couldn't be read, if that loss was accepted."""
    stamp: str | None
    digest: int
    """Of the input: see `locations.stamps` and `Sample.digest`."""
    fields: str
    environment: str
    """The `Schema` of the records, and the versions and chip that made them, as JSON texts."""

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Receipt":
        """Texts repeat across the units of a job, so they are shared."""
        values = (document[name] for name in cls._fields)
        return cls._make(sys.intern(value) if isinstance(value, str) else value for value in values)


def _folder(unit: int) -> str:
    return f"{RECEIPTS}/{unit // _UNITS_A_FOLDER:03d}"


def receipt_name(unit: int) -> str:
    return f"{_folder(unit)}/{unit:06d}.json"


def read_receipt(store: Store, unit: int) -> Receipt | None:
    return _read(store, receipt_name(unit))


def _read(store: Store, name: str) -> Receipt | None:
    """A damaged receipt is as good as none: its unit is done again."""
    try:
        return Receipt.from_json(json.loads(store.read(name) or b""))
    except (ValueError, KeyError, TypeError):
        return None


def folders_of(units: range) -> list[range]:
    """`units`, cut where their receipts' folders change."""
    starts = range(units.start - units.start % _UNITS_A_FOLDER, units.stop, _UNITS_A_FOLDER)
    return [range(max(at, units.start), min(at + _UNITS_A_FOLDER, units.stop)) for at in starts]


def finished_among(store: Store, units: range) -> list[int]:
    """`units` must lie in one folder. This costs one listing."""
    numbers = (name.removesuffix(".json") for name in store.names(_folder(units.start)))
    return sorted(int(number) for number in numbers if number.isdigit() and int(number) in units)


def file_checksum(path: str) -> str:
    with open(path, "rb") as file:
        return checksum(file)


def publish(store: Store, name: str, shard: str, skips: str | None, receipt: Receipt) -> Receipt:
    """Publishes the staged `shard` as `name`, and returns the receipt that stands."""
    receipt = receipt._replace(bytes=os.path.getsize(shard), xxh128=file_checksum(shard))
    if skips:
        receipt = receipt._replace(skips=f"{SKIPPED}/{receipt.unit:06d}-{file_checksum(skips)[:8]}.jsonl")
        store.publish(skips, str(receipt.skips), replace=False)
    draft = _draft_name(receipt.unit, receipt.xxh128)
    store.write_json(draft, receipt._asdict())
    if not store.publish(shard, name, replace=False):
        standing = store.checksum(name)
        # In this order: a draft is removed only after its receipt is written.
        drafted = _read(store, _draft_name(receipt.unit, standing))
        issued = read_receipt(store, receipt.unit)
        if issued and issued.xxh128 == standing:
            store.remove(draft)
            return issued
        if issued and not drafted:
            raise UnitError(f"{store.path(name)} doesn't match its receipt; run `jaxenc verify --redo`")
        if drafted:
            receipt = drafted
        else:  # Nobody vouches for what lies there.
            store.publish(shard, name)
    store.write_json(receipt_name(receipt.unit), receipt._asdict())
    for used in {draft, _draft_name(receipt.unit, receipt.xxh128)}:
        store.remove(used)
    return receipt


def _draft_name(unit: int, xxh128: str) -> str:
    return f"{DRAFTS}/{unit:06d}-{xxh128[:16]}.json"


def reopen(store: Store, units: Iterable[tuple[int, str]]) -> None:
    """Makes finished units, each given with its shard's name, unfinished again."""
    store.remove(MANIFEST)
    store.remove(CHECKPOINTS, folder=True)  # They hold copies of the receipts.
    store.remove(DRAFTS, folder=True)
    for unit, name in units:
        store.remove(receipt_name(unit))
        store.remove(name)
