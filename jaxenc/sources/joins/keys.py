"""Matches a sample's key with a row's or a file's, though one has an extension or more of the path."""

import os
import pickle
import sqlite3
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from jaxenc.errors import SampleError
from jaxenc.sources import splits
from jaxenc.sources.sample import MEDIA
from jaxenc.sources.tables.disk_index import Index

_EXAMPLES = 3
_FOLDERS_KEPT = 1000


class Match(NamedTuple):
    number: int
    """Of the first entry with this key, from 1."""
    values: list[tuple[str, Any]]
    """Each entry with this key, after the extension that its name had."""
    is_exact: bool
    is_doubtful: bool = False
    """Whether it lies in one of several folders, of which none is known to be the input's."""


def split_key(key: object) -> tuple[str, str]:
    """The key as both sides spell it, and any extension of a picture or clip that it had."""
    key = int(key) if isinstance(key, float) and key.is_integer() else key
    name = (key.decode(errors="replace") if isinstance(key, bytes) else str(key)).strip()
    if not name.isascii():  # macOS spells accents as two characters.
        name = unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()
    stem, dot, extension = name.replace("\\", "/").removeprefix("./").rpartition(".")
    return (stem, extension.lower()) if dot and extension.lower() in MEDIA else (stem + dot + extension, "")


def _backwards(key: str) -> str:
    """`a/b/c` as `c/b/a/`, so that the paths which end alike lie together in the index."""
    return "/".join(reversed(key.split("/"))) + "/"


def store(database: sqlite3.Connection, entries: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    """Indexes `(key, value)` pairs. Returns how many entries and keys there are, and the first keys."""
    examples: list[str] = []
    folders: set[str] = set()
    shared: list[str] = []  # What all keys' folders start with, once there is one.

    def stored(entry: tuple[object, Any]) -> tuple[str, str, bytes]:
        if len(examples) < _EXAMPLES:
            examples.append(str(entry[0])[:100])
        key, extension = split_key(entry[0])
        folder = key[: key.rfind("/") + 1]
        if not shared or not folder.startswith(shared[0]):
            shared[:] = [os.path.commonprefix([*shared, folder])]  # noqa: RUF071 - Keys, not paths.
        if len(folders) < _FOLDERS_KEPT:
            folders.update(folder.split("/"))
        return _backwards(key), extension, pickle.dumps(entry[1])

    database.execute("create table entries (path text, extension text, value)")
    database.executemany("insert into entries values (?, ?, ?)", map(stored, entries))
    database.execute("create index by_path on entries (path)")
    (count,) = database.execute("select coalesce(max(rowid), 0) from entries").fetchone()
    (keys,) = database.execute("select count(*) from (select distinct path from entries)").fetchone()
    return {
        "entries": count,
        "keys": keys,
        "examples": examples,
        "folders": folders,
        "shared_start": "".join(shared),
    }


def find(index: Index, key: str, places: Sequence[str], *, exactly: bool = False) -> Match | None:
    """The entries with this very key; else with the longest end of it; else with a key that ends in it.

    `places` are the names of the folder or archive in which `key` starts. Raises SampleError if there is
    a choice. With `exactly`, an entry may differ from `key` only by a path to one of those places.
    """
    path = _backwards(key)
    end = len(path)
    while end:
        if match := _entries(index, path[:end], is_exact=end == len(path)):
            return match
        end = 0 if exactly else path.rfind("/", 0, end - 1) + 1
    for place in places:
        if found := _longer(index, f"{path}{place}/", lambda _: True):
            return _entries(index, found, is_exact=False)
    if exactly:
        return None
    found = _longer(index, path, lambda it: _may_lie_in(it[len(path) :].split("/"), places, index))
    if not found or not (match := _entries(index, found, is_exact=False)):
        return None
    extra = _backwards(found[len(path) : -1])
    return match._replace(is_doubtful=not index.facts["shared_start"].startswith(extra))


def other_than(index: Index, numbers: Collection[int], most: int) -> list[str]:
    """The first keys that aren't those of the matches with these `number`s."""
    firsts = index.all(
        "select min(rowid), path from entries group by path order by 1 limit ?", len(numbers) + most
    )
    return [_backwards(path[:-1])[:-1] for number, path in firsts if number not in numbers][:most]


def _longer(index: Index, path: str, fits: Callable[[str], bool]) -> str | None:
    query = "select distinct path from entries where path >= ? and path < ? order by path limit 10"
    longer = [
        it for (it,) in index.all(query, path, path[:-1] + "0") if fits(it)
    ]  # "0" sorts just after "/".
    if len(longer) > 1:
        first, second = (_backwards(it[:-1])[:-1] for it in longer[:2])
        raise SampleError(f"both {first} and {second} could be its partner")
    return longer[0] if longer else None


def _may_lie_in(folders: list[str], places: Sequence[str], index: Index) -> bool:
    """An entry in `folders` belongs elsewhere if others are in the input's place, or if its split differs."""
    if not set(places).isdisjoint(folders):
        return True
    own = [name for name in places[:1] if splits.is_split_folder(name)]
    theirs = [name for name in folders if splits.is_split_folder(name)]
    if own and theirs:
        return any(splits.is_same(own[0], name) or splits.is_same(name, own[0]) for name in theirs)
    return index.facts["folders"].isdisjoint(places)


def _entries(index: Index, path: str, *, is_exact: bool) -> Match | None:
    found = index.all("select rowid, extension, value from entries where path = ? order by rowid", path)
    values = [(extension, pickle.loads(value)) for _, extension, value in found]
    return Match(found[0][0], values, is_exact) if found else None
