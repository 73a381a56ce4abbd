"""The folder that musubi-tuner and sd-scripts train from: cache files in subsets, and a TOML that lists them.

Each file of the index names its rows' cache files. It is published after them, and so marks them as done.
"""

import collections
import glob
import json
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from jaxenc.dataset.fields import safe_names
from jaxenc.errors import RequestError, SampleError
from jaxenc.export.export import Export, json_text
from jaxenc.export.rows import Rows
from jaxenc.sources.formats import kind_of
from jaxenc.transforms.captions import captions_in
from jaxenc.wording import counted

CONFIG, _EARLIER_CONFIG = "dataset.toml", "dataset.toml.old"
_REPEATED = re.compile(r"([1-9][0-9]{0,2})_(.*)", re.DOTALL)
_KEY_CHARACTERS = 48  # As many as `safe_names` keeps. A path's end says the most.


class Row(NamedTuple):
    record: dict[str, Any]
    stem: str
    """Of its files. It has no dot, and ends in the row's number, so it is unique in any letter case."""
    captions: list[str]
    subject: str
    """The `name` of its folder `10_name`, if it has one."""
    rng: np.random.Generator


class Cached(NamedTuple):
    """What a format makes of a row."""

    kind: str
    """Rows of one kind, and with as many repeats, share a subset's folder."""
    files: dict[str, bytes]
    facts: dict[str, Any]
    """For the format's `finish`."""


def require_usable_path(export: Export, trainer: str) -> None:
    if not export.store.is_local:
        raise RequestError(
            f"{trainer} reads only a local folder, whose path {CONFIG} must hold. Export on the machine that "
            "trains, to a local --output; the --input may stay in a bucket"
        )
    if glob.has_magic(root := absolute(export)) or not root.isprintable():
        raise RequestError(
            f"{trainer} searches for its files by a pattern, and could miss those in {root!r}; "
            "choose an --output whose path has no control code, and none of [ * ?"
        )


def absolute(export: Export, *names: str) -> str:
    """Both trainers would look for a relative path in their own working folder."""
    return os.path.abspath(os.path.join(export.store.url, *names))


def write(export: Export, rows: Rows, path: str, cache: Callable[[Row], Cached]) -> None:
    with open(path, "w", encoding="utf-8") as index:
        for number, record in rows:
            key = str(record.get("key", ""))
            (name,) = safe_names([key[-_KEY_CHARACTERS:]]).values()
            repeats, subject = _repeated_folder(export.reader.input_of(number), key)
            rng = np.random.default_rng([export.settings.seed % 2**64, number])
            row = Row(record, f"{name}-{number:06d}", _captions(export, record), subject, rng)
            cached = cache(row)
            subset = f"{cached.kind}-repeats-{repeats}"
            for file, data in cached.files.items():
                export.put(f"{subset}/{file}", data)
            entry = {"key": key, "subset": subset, "repeats": repeats, "has_caption": any(row.captions)}
            entry |= {"files": {file: len(data) for file, data in cached.files.items()}, **cached.facts}
            index.write(json_text(entry) + "\n")


def _repeated_folder(input: str, key: str) -> tuple[int, str]:
    """The number and the name of the nearest folder like `10_name`. A key omits its input's own name."""
    folder = "" if kind_of(input) else posixpath.basename(input)
    found = filter(None, map(_REPEATED.fullmatch, reversed(f"{folder}/{key}".split("/")[:-1])))
    return next(((int(match[1]), match[2]) for match in found), (1, ""))


def _captions(export: Export, record: dict[str, Any]) -> list[str]:
    try:
        captions = captions_in(record.get(export.text), export.text)
    except SampleError:  # It is other JSON than captions.
        return []
    return captions if isinstance(captions, list) else [captions] if captions else []


def entries(export: Export, file: str) -> list[dict[str, Any]]:
    """Of one file of the index."""
    return [json.loads(line) for line in (export.store.read(file) or b"").splitlines()]


def is_whole(export: Export, file: str) -> bool:
    """musubi-tuner's own caching scripts delete the files whose pictures they don't find."""
    return all(
        export.store.size(f"{entry['subset']}/{name}") == size
        for entry in entries(export, file)
        for name, size in entry["files"].items()
    )


def subsets(export: Export, files: list[str]) -> dict[str, dict[str, Any]]:
    """By each one's folder: its last entry, with the `rows` and the `uncaptioned` rows of them all."""
    found: dict[str, dict[str, Any]] = {}
    for file in files:
        for entry in entries(export, file):
            before = found.get(entry["subset"], {"rows": 0, "uncaptioned": 0})
            uncaptioned = before["uncaptioned"] + (not entry["has_caption"])
            found[entry["subset"]] = entry | {"rows": before["rows"] + 1, "uncaptioned": uncaptioned}
    return dict(sorted(found.items()))


def write_config(export: Export, config: dict[str, Any], found: dict[str, dict[str, Any]]) -> Iterator[str]:
    """A user edits it, so a rerun replaces it only if the folder has moved."""
    quoted = (tomli_w.dumps({"path": absolute(export, name)}).partition("=")[2].strip() for name in found)
    earlier = export.store.read(CONFIG) or b""
    if not any(path.encode() in earlier for path in quoted):
        if earlier:
            export.store.write(_EARLIER_CONFIG, earlier)
            yield f"{CONFIG} named another folder, so it is written anew. Its edits are in {_EARLIER_CONFIG}"
        export.store.write(CONFIG, tomli_w.dumps(config).encode())
    rows: collections.Counter[int] = collections.Counter()
    for subset in found.values():
        rows[subset["repeats"]] += subset["rows"]
    if set(rows) != {1}:
        listed = ", ".join(f"{counted(rows[n], 'row')} {counted(n, 'time')}" for n in sorted(rows))
        yield f"By their folders' names, an epoch takes {listed}; {CONFIG} has that as num_repeats"
    uncaptioned = sum(subset["uncaptioned"] for subset in found.values())
    if uncaptioned:
        yield f"The dataset has no caption for {counted(uncaptioned, 'row')}; see encode's --caption_template"


def instructions(export: Export, script: str, flags: list[str], advice: str) -> str:
    """The flags have a line of their own, which a shell takes as it is."""
    line = shlex.join([f"--dataset_config={absolute(export, CONFIG)}", *flags])
    return f"Give {script} these flags, beside those of your model and optimiser:\n  {line}\n{advice}"
