"""`rewrite --exclude`: the keys in a file, held against the keys that the inputs have."""

import posixpath
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxenc import text
from jaxenc.errors import RequestError, StorageError, UnitError
from jaxenc.format import index, records, shards
from jaxenc.job.rewrite.merge import Part
from jaxenc.sources.encoded import paths_in, places_of
from jaxenc.sources.sample import MEDIA
from jaxenc.storage import locations, streams
from jaxenc.wording import counted

Log = Callable[[str], None]

_SHOWN = 20
_COMPARED_RECORDS = 20_000_000  # At 8 bytes each.


class Excluded(NamedTuple):
    lines: Sequence[str] = ()
    keys: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()
    """The paths and URLs by which lines name the records of a table."""


def _lines(path: str, encoding: str | None, access: streams.Access) -> list[str]:
    try:
        with streams.open_uncached(locations.normalise(path), access.read_timeout) as file:
            lines = text.decode(file.read(), encoding).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise RequestError(f"--exclude: there is no file {locations.public_name(path)}") from None
    except ValueError as error:
        raise RequestError(f"--exclude: {locations.public_name(path)} can't be read: {error}") from None
    return list(dict.fromkeys(line.removeprefix("\ufeff") for line in lines if line.strip()))


def read(
    path: str | None, encoding: str | None, parts: Sequence[Part], access: streams.Access, log: Log
) -> Excluded:
    """Says which lines match no record."""
    if path is None:
        return Excluded()
    if not (lines := _lines(path, encoding, access)):
        log("warning: --exclude has no effect, since its file lists no key.")
        return Excluded()
    keys = _keys_among(lines, parts, access)
    for part in parts:  # A path through the folder that it was encoded from.
        for place in places_of(part.manifest):
            inside = {line: f"/{line}".partition(f"/{place}/")[2] for line in lines if line not in keys}
            found = _keys_among([path for path in inside.values() if path], [part], access)
            keys |= {line: found[path] for line, path in inside.items() if path in found}
    if loosely := [(line, key) for line, key in keys.items() if key != line.strip()]:
        others = f", and {len(loosely) - 1:,} more in that way" if loosely[1:] else ""
        log(f"--exclude: took {loosely[0][0]!r} for the key {loosely[0][1]!r}{others}.")
    rest = [line for line in lines if line not in keys]
    paths = _paths_among(rest, parts, access)
    if unmatched := [line for line in rest if paths.isdisjoint(_spellings(line))]:
        more = f", and {len(unmatched) - _SHOWN:,} more" if len(unmatched) > _SHOWN else ""
        log(
            f"warning: --exclude: no record matches {len(unmatched):,} of its {counted(len(lines), 'key')}: "
            f"{', '.join(map(repr, unmatched[:_SHOWN]))}{more}."
        )
    # Should a damaged shard have hidden a record, it is still left out.
    return Excluded(lines, frozenset([*keys.values(), *unmatched]), frozenset([*paths, *unmatched]))


def _keys_among(lines: list[str], parts: Sequence[Part], access: streams.Access) -> dict[str, str]:
    """By line, the key that it stands for."""
    wanted = np.unique(np.array([index.key_hash(it) for line in lines for it in _spellings(line)], np.uint64))
    present: set[int] = set()
    for hashes in (hashes for part in parts if lines for hashes in _key_hashes(part, access)):
        nearest = wanted[np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)]
        present.update(hashes[nearest == hashes].tolist())
    found = {line: [it for it in _spellings(line) if index.key_hash(it) in present] for line in lines}
    return {line: keys[0] for line, keys in found.items() if keys}


def _paths_among(lines: list[str], parts: Sequence[Part], access: streams.Access) -> set[str]:
    """No index has these, so it takes a pass over the records."""
    wanted, found = {it for line in lines for it in _spellings(line)}, set[str]()
    for part in parts if wanted else ():
        if paths_in({name: "" for name, field in part.manifest["fields"].items() if field["type"] == "text"}):
            for shard in part.manifest["shards"]:
                found.update(
                    it for one in _records(part, shard, access) for it in paths_in(one) if it in wanted
                )
    return found


def _spellings(line: str) -> Iterator[str]:
    """As it is; then as an editor or a spreadsheet may have changed it; then as a picture's file name."""
    yield line
    bare = line.strip()
    if len(bare) > 2 and bare[0] == bare[-1] == '"':
        bare = bare[1:-1].replace('""', '"')
    stem, extension = posixpath.splitext(bare)
    for name in (bare, stem) if extension[1:].lower() in MEDIA else (bare,):
        yield from (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))


def warn_of_shared_keys(parts: Sequence[Part], access: streams.Access, log: Log) -> None:
    if len(parts) < 2 or sum(part.manifest["written"] for part in parts) > _COMPARED_RECORDS:
        return
    each = [np.unique(np.concatenate([np.zeros(0, np.uint64), *_key_hashes(part, access)])) for part in parts]
    if shared := int((np.unique(np.concatenate(each), return_counts=True)[1] > 1).sum()):
        log(f"warning: more than one input has {counted(shared, 'key')}. All their records are kept.")


def _key_hashes(part: Part, access: streams.Access) -> Iterator[np.ndarray]:
    """Of each shard. One that has no sound index is read."""
    for shard in part.manifest["shards"]:
        name = shard.get("index")
        if name and index.NAME.fullmatch(name) and index.is_sound(name, data := part.store.read(name)):
            yield index.from_bytes(data or b"")["key"]
        else:
            yield np.array([index.key_hash(one["key"]) for one in _records(part, shard, access)], np.uint64)


def _records(part: Part, shard: dict[str, Any], access: streams.Access) -> Iterator[dict[str, Any]]:
    """As far as they can be read. The job reports a damaged shard when it gets there."""
    try:
        with streams.local_path(part.store.path(shard["file"]), access) as path:
            for stored in shards.read_all(path, shard["written"]):
                yield records.parse(stored, parse_json=False)
    except StorageError:
        raise
    except (UnitError, FileNotFoundError):
        return
