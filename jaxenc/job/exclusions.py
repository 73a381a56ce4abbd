"""`rewrite --exclude`: the keys in a file, held against the keys that the inputs have."""

import hashlib
import posixpath
import unicodedata
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxenc import text
from jaxenc.errors import RequestError, StorageError, UnitError
from jaxenc.format import index, records, shards
from jaxenc.job.merge import Part
from jaxenc.sources.sample import MEDIA
from jaxenc.storage import locations, streams
from jaxenc.wording import counted

Log = Callable[[str], None]

_SHOWN = 20
_COMPARED_RECORDS = 20_000_000  # At 8 bytes each.


def read_keys(path: str, encoding: str | None, access: streams.Access) -> list[str]:
    try:
        with streams.open_uncached(locations.normalise(path), access.read_timeout) as file:
            lines = text.decode(file.read(), encoding).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise RequestError(f"--exclude: there is no file {locations.public_name(path)}") from None
    except ValueError as error:
        raise RequestError(f"--exclude: {locations.public_name(path)} can't be read: {error}") from None
    return list(dict.fromkeys(line.removeprefix("\ufeff") for line in lines if line.strip()))


def identity(keys: frozenset[str]) -> str:
    """For the fingerprint. The new dataset mustn't name what was taken out."""
    digest = hashlib.sha256("\n".join(sorted(keys)).encode(errors="replace")).hexdigest()[:16]
    return f"a list of {len(keys)} (hash {digest})"


def matched(lines: list[str], parts: Sequence[Part], access: streams.Access, log: Log) -> frozenset[str]:
    """The keys that the lines stand for. Says which lines match no record."""
    spellings = {line: list(_spellings(line)) for line in lines}
    wanted = np.unique(
        np.array([index.key_hash(it) for some in spellings.values() for it in some], np.uint64)
    )
    present: set[int] = set()
    for part in parts if lines else ():
        for hashes in _key_hashes(part, access):
            nearest = wanted[np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)]
            present.update(hashes[nearest == hashes].tolist())
    found = {
        line: next((it for it in some if index.key_hash(it) in present), None)
        for line, some in spellings.items()
    }
    if loosely := [(line, key) for line, key in found.items() if key is not None and key != line.strip()]:
        line, key = loosely[0]
        log(f"--exclude: took {line!r} for the key {key!r}, and {len(loosely) - 1:,} more in that way.")
    if unmatched := [line for line, key in found.items() if key is None]:
        more = f", and {len(unmatched) - _SHOWN:,} more" if len(unmatched) > _SHOWN else ""
        log(
            f"warning: --exclude: no record matches {len(unmatched):,} of its {counted(len(lines), 'key')}: "
            f"{', '.join(map(repr, unmatched[:_SHOWN]))}{more}."
        )
    if not lines:
        log("warning: --exclude has no effect, since its file lists no key.")
    # Should a damaged shard have hidden a key, it is still left out.
    return frozenset(line if key is None else key for line, key in found.items())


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
    """Of each shard. One that has no sound index is read, as far as it can be."""
    for shard in part.manifest["shards"]:
        name = shard.get("index")
        if name and index.NAME.fullmatch(name) and index.is_sound(name, data := part.store.read(name)):
            yield index.from_bytes(data or b"")["key"]
            continue
        keys = []
        try:
            with streams.local_path(part.store.path(shard["file"]), access) as path:
                for stored in shards.read_all(path, shard["written"]):
                    keys.append(index.key_hash(records.parse(stored, parse_json=False)["key"]))
        except StorageError:
            raise
        except (UnitError, FileNotFoundError):  # The job reports it when it gets there.
            pass
        yield np.array(keys, np.uint64)
