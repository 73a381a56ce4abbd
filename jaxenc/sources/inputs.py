"""From `--input` to a list of files, folders and pipes, each with its format."""

import collections
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence

import braceexpand

from jaxenc import text
from jaxenc.errors import RequestError
from jaxenc.format.manifest import PROGRESS, read_manifest
from jaxenc.sources.base import Input
from jaxenc.sources.formats import FORMATS
from jaxenc.sources.grouping import is_hidden
from jaxenc.sources.sample import MEDIA
from jaxenc.sources.walk import METADATA_FILES
from jaxenc.storage import locations
from jaxenc.storage.store import Store

_LOOSE = "loose"  # A picture or clip given by its own path.
_BY_EXTENSION = {extension: name for name, format in FORMATS.items() for extension in format.extensions}
_FILES_TO_JUDGE_A_FOLDER = 1000


def expand(specs: Sequence[str], format: str | None = None) -> list[Input]:
    """Inputs in order: as listed, with globs and folders sorted. A missing file isn't yet an error."""
    if format is not None and format not in FORMATS:
        raise RequestError(f"--input_format={format}: choose from {', '.join(FORMATS)}")
    found = [item for spec in specs for item in _expand_one(spec, format)]
    paths = [url for url, kind in found if locations.scheme(url) not in ("pipe", "http") and kind != _LOOSE]
    shared = len(_common_folder(paths))
    inputs: list[Input] = []
    for loose, run in itertools.groupby(found, key=lambda item: item[1] == _LOOSE):
        if loose:
            inputs += _as_folders([url for url, _ in run])
            continue
        for url, kind in run:
            inputs.append(Input(url, kind, _name(url, shared)))
    return inputs


def require_present(inputs: Sequence[Input]) -> None:
    """Catches a mistyped name before anything is written. Pipes and servers aren't asked twice."""
    files = [i.url for i in inputs if FORMATS[i.format].extensions and locations.scheme(i.url) != "http"]
    missing = [url for url, stamp in zip(files, locations.stamps(files), strict=True) if stamp is None]
    if missing:
        more = f", nor {len(missing) - 1} more of the inputs" if missing[1:] else ""
        raise RequestError(f"there is no file {missing[0]}{more}")


def contents(input: Input) -> str:
    """A few words on an input in which no sample was found."""
    files = itertools.islice(_files_under(input.url, ()), 10) if input.format == "folder" else ()
    return ", ".join(map(posixpath.basename, files)) or "no samples"


def _expand_one(spec: str, format: str | None) -> Iterator[tuple[str, str]]:
    spec = locations.normalise(spec)
    if not spec.removeprefix("pipe:").strip():
        raise RequestError("--input is empty")
    try:
        patterns = [spec] if _exists(spec) else list(braceexpand.braceexpand(spec, escape=False))
    except ValueError:  # The braces don't pair up, so they are just text.
        patterns = [spec]
    for pattern in patterns:
        kind = locations.scheme(pattern)
        if kind in ("pipe", "http"):
            yield pattern, format or _stream_format(pattern)
        elif re.search(r"[*?[]", pattern) and not _exists(pattern):
            yield from _matches(pattern, format)
        else:
            yield from _identify(pattern if kind else os.path.abspath(pattern), format, pattern)


def _exists(url: str) -> bool:
    return not locations.scheme(url) and os.path.lexists(url)


def _matches(pattern: str, format: str | None) -> Iterator[tuple[str, str]]:
    if kind := locations.scheme(pattern):
        system, path = locations.filesystem(pattern)
        urls = [f"{kind}://{match}" for match in system.glob(path)]
        urls = [url for url in urls if not is_hidden(posixpath.basename(url))]
    else:
        urls = [os.path.abspath(match) for match in glob.glob(pattern, recursive=True)]
    urls = sorted(url for url in urls if "__MACOSX" not in url.split("/"))
    if not urls:
        raise RequestError(f"nothing matches {pattern}")
    if format not in (None, "folder"):
        chosen = urls
    else:  # `*` also matches sidecars, READMEs and statistics.
        chosen = _of_main_kind(urls)[1] or [url for url in urls if locations.is_folder(url)] or urls
        folders = [url for url in urls if not _kind(url) and "**" not in pattern and os.path.isdir(url)]
        chosen = sorted({*chosen, *folders})
    for url in chosen:
        yield from _identify(url, format, url)


def _kind(url: str) -> str | None:
    """The format that a file's name announces."""
    name = re.sub(r"\.(gz|bz2|xz|zst)$", "", url.lower())
    extension = posixpath.splitext(name)[1][1:]
    return _LOOSE if extension in MEDIA else _BY_EXTENSION.get(extension)


def _stream_format(url: str) -> str:
    words = (word.partition("?")[0] for word in re.split(r"[\s'\"|;]+", url))
    return next((kind for kind in map(_kind, words) if kind not in (None, _LOOSE)), None) or "webdataset"


def _identify(url: str, format: str | None, given: str) -> Iterator[tuple[str, str]]:
    kind = _kind(url)
    # A name that announces a file spares a remote store one request a shard.
    if (not kind or not locations.scheme(url)) and locations.is_folder(url):
        yield from _inside(url.rstrip("/") or "/", format)
    elif format and FORMATS[format].extensions:
        yield url, format
    elif kind and (kind != _LOOSE or locations.scheme(url) or _exists(url)):
        yield url, kind
    else:
        yield url, _sniff(url, given)


def _sniff(url: str, given: str) -> str:
    from jaxenc.storage.streams import decompressed, open_uncached

    try:
        with open_uncached(url, timeout=300) as file:
            head = decompressed(file).read(512)
    except FileNotFoundError:
        raise RequestError(f"there is no file or folder {given}") from None
    if head[257:262] == b"ustar":
        return "webdataset"
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.lstrip().startswith(b"{"):
        return "jsonl"
    if ".array_record" in url:
        raise RequestError(f"{given} is one shard of a dataset; give its folder as --input")
    if head.startswith(b"PK"):
        raise RequestError(f"{given} is a zip file or a workbook; unpack it, or save it as CSV")
    raise RequestError(f"can't tell the format of {given}; give --input_format, one of {', '.join(FORMATS)}")


def _inside(folder: str, format: str | None) -> Iterator[tuple[str, str]]:
    """A folder is a dataset, a tree of pictures, or a place where shards or tables are kept."""
    store = Store(folder)
    names = set(store.names())
    if format and not FORMATS[format].extensions:
        yield folder, format
    elif PROGRESS in names or read_manifest(store):
        yield folder, "converted"
    elif {"dataset_info.json", "features.json"} <= names:
        yield folder, "tfds"
    else:
        first = list(itertools.islice(_files_under(folder, ()), _FILES_TO_JUDGE_A_FOLDER))
        if prepared := [posixpath.dirname(url) for url in first if url.endswith("/features.json")]:
            if len(prepared) == 1 and any(".array_record-" in url or ".tfrecord-" in url for url in first):
                yield from _inside(prepared[0], format)
                return
        kind = format or _of_main_kind(first)[0]
        if kind in (None, _LOOSE):
            yield folder, "folder"
            return
        files = [url for url in _files_under(folder, ()) if _kind(url) == kind]
        if not files:
            raise RequestError(f"{folder} holds no {kind} files")
        yield from ((url, str(kind)) for url in files)


def _files_under(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    real = folder if locations.scheme(folder) else os.path.realpath(folder)
    entries = locations.list_folder(folder)
    if real not in above and (PROGRESS, True) not in entries:
        for name, is_folder in sorted(entries, key=lambda entry: entry.name + "/" * entry.is_folder):
            if not is_hidden(name):
                url = locations.join(folder, name)
                yield from _files_under(url, (*above, real)) if is_folder else [url]


def _of_main_kind(urls: list[str]) -> tuple[str | None, list[str]]:
    """Pictures or tars, whichever weigh more, and only then tables: img2dataset leaves one beside each."""
    kinds = collections.defaultdict(list)
    for url in urls:
        if kind := _kind(url):
            kinds[kind].append(url)
    rivals = [kind for kind in (_LOOSE, "webdataset") if kind in kinds]
    if rivals == [_LOOSE] and len(kinds[_LOOSE]) < 10 and "parquet" in kinds:
        # A Hub repository: the data in parquet files, and a picture or two for its front page.
        if not any(url.endswith(METADATA_FILES) or re.search(r"/\d+\.parquet$", url) for url in urls):
            rivals.append("parquet")
    if len(rivals) > 1:
        rivals.sort(key=lambda kind: -sum(locations.size_of(url) or 0 for url in kinds[kind][:1000]))
    kind = next(iter(rivals or [name for name in FORMATS if name in kinds]), None)
    return kind, kinds[kind] if kind else []


def _as_folders(urls: list[str]) -> Iterator[Input]:
    """Loose pictures are read as part of the folder they share, so their sidecars come along."""
    root = _common_folder(urls)
    breaks = [i for i in range(1, len(urls)) if urls[i] <= urls[i - 1]]
    for start, stop in itertools.pairwise([0, *breaks, len(urls)]):
        only = frozenset(url[len(root) :] for url in urls[start:stop])
        yield Input(
            root.rstrip("/") or "/", "folder", _name(root.rstrip("/"), root.rfind("/", 0, -1) + 1), only
        )


def _common_folder(urls: list[str]) -> str:
    prefix = os.path.commonprefix([min(urls), max(urls)]) if urls else ""  # noqa: RUF071 - URLs, too.
    return prefix[: prefix.rfind("/") + 1]


def _name(url: str, shared: int) -> str:
    if locations.scheme(url) in ("pipe", "http"):
        return locations.public_name(url)
    return text.from_file_name(url[shared:])
