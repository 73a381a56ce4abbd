"""Matches a sample's key with a row's or a file's, though one has an extension or more of the path."""

import pickle
import sqlite3
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxenc.errors import SampleError
from jaxenc.sources.sample import MEDIA
from jaxenc.sources.tables.disk_index import Index

_EXAMPLES = 3


class Match(NamedTuple):
    number: int
    """Of the first entry with this key, from 1."""
    values: list[tuple[str, Any]]
    """Each entry with this key, after the extension that its name had."""
    is_exact: bool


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

    def stored(entry: tuple[object, Any]) -> tuple[str, str, bytes]:
        if len(examples) < _EXAMPLES:
            examples.append(str(entry[0])[:100])
        key, extension = split_key(entry[0])
        return _backwards(key), extension, pickle.dumps(entry[1])

    database.execute("create table entries (path text, extension text, value)")
    database.executemany("insert into entries values (?, ?, ?)", map(stored, entries))
    database.execute("create index by_path on entries (path)")
    (count,) = database.execute("select coalesce(max(rowid), 0) from entries").fetchone()
    (keys,) = database.execute("select count(*) from (select distinct path from entries)").fetchone()
    return {"entries": count, "keys": keys, "examples": examples}


def find(index: Index, key: str) -> Match | None:
    """The entries with this very key; else with the longest end of it; else with a key that ends in it.

    Raises SampleError if that leaves a choice.
    """
    path = _backwards(key)
    end = len(path)
    while end:
        if match := _entries(index, path[:end], is_exact=end == len(path)):
            return match
        end = path.rfind("/", 0, end - 1) + 1
    query = "select distinct path from entries where path > ? and path < ? order by path limit 2"
    longer = [found for (found,) in index.all(query, path, path[:-1] + "0")]  # "0" sorts just after "/".
    if len(longer) > 1:
        first, second = (_backwards(found[:-1])[:-1] for found in longer)
        raise SampleError(f"both {first} and {second} could be its partner")
    return _entries(index, longer[0], is_exact=False) if longer else None


def _entries(index: Index, path: str, *, is_exact: bool) -> Match | None:
    found = index.all("select rowid, extension, value from entries where path = ? order by rowid", path)
    values = [(extension, pickle.loads(value)) for _, extension, value in found]
    return Match(found[0][0], values, is_exact) if found else None
