"""From `--input` to a list of files, folders and pipes, each with its format."""

import collections
import glob
import itertools
import json
import os
import pathlib
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import braceexpand

from jaxenc import text
from jaxenc.errors import RequestError
from jaxenc.format.manifest import PROGRESS, read_manifest
from jaxenc.sources.base import Context, Input
from jaxenc.sources.formats import FORMATS, LOOSE, NAMED_FORMATS, kind_of
from jaxenc.sources.grouping import is_hidden
from jaxenc.sources.npy_folders import are_npy_folders
from jaxenc.sources.sample import MEDIA
from jaxenc.sources.trees import METADATA_FILES, files_under
from jaxenc.sources.zip_file import ZipFile
from jaxenc.storage import locations, streams
from jaxenc.storage.store import Store
from jaxenc.transforms.image.headers import NPY_START
from jaxenc.wording import counted

_LFS_POINTER_BYTES = 1024
_MAX_FILES = 1_000_000
LEFT_OUT = "left out"
"""Stands for the format of a file that may be data, but lies among files of another format."""

_FILES_TO_JUDGE_A_FOLDER = 1000
_PICTURES_OF_A_FRONT_PAGE = 10
LAST_RESORTS = ("zip", "json", "txt", "hdf5")
"""Files of these kinds lie beside all sorts of data, so they count only where there is nothing else."""
_NON_DATA_FILES = re.compile(
    r"(readme|licen[cs]e|notice|requirements|state|dataset_\w+|\w*_stats)\.\w+", re.I
)
_PRINTS_ONE_FILE = re.compile(r"pipe:\s*(\w*cat|curl|wget|gsutil|gcloud|aws|s5cmd|rclone)\s")


class Found(NamedTuple):
    url: str
    format: str
    split: str | None = None


def expand(
    specs: Sequence[str], format: str | None = None, log: Callable[[str], None] = lambda line: None
) -> list[Input]:
    """Inputs in order: as listed, with globs and folders sorted. A missing file isn't yet an error."""
    if format is not None and format not in NAMED_FORMATS:
        raise RequestError(f"--input_format={format}: choose from {', '.join(NAMED_FORMATS)}")
    found = [item for spec in specs for item in _expand_one(spec, format)]
    taken = {item.url for item in found if item.format != LEFT_OUT}
    if left := [item.url for item in found if item.url not in taken]:
        names = ", ".join(text.from_file_name(posixpath.basename(url)) for url in left[:3])
        log(
            f"Leaving out {counted(len(left), 'file')} of another format than the rest, such as "
            f"{names}. To encode one too, give it as an --input of its own; to add its fields, as --join."
        )
    found = [item for item in found if item.format != LEFT_OUT]
    paths = [url for url, kind, _ in found if locations.scheme(url) not in ("pipe", "http") and kind != LOOSE]
    shared = len(_common_folder(paths))
    inputs: list[Input] = []
    for loose, run in itertools.groupby(found, key=lambda item: item.format == LOOSE):
        if loose:
            inputs += _as_folders([item.url for item in run])
        else:
            inputs += [Input(url, kind, _name(url, shared), split=split) for url, kind, split in run]
    return inputs


def require_present(inputs: Sequence[Input]) -> None:
    """Catches a mistyped name before anything is written. Pipes and servers aren't asked twice."""
    files = [i.url for i in inputs if FORMATS[i.format].extensions and locations.scheme(i.url) != "http"]
    missing = [url for url, stamp in zip(files, locations.stamps(files), strict=True) if stamp is None]
    if missing:
        more = f", nor {len(missing) - 1} more of the inputs" if missing[1:] else ""
        raise RequestError(f"there is no file {missing[0]}{more}")
    for path in files:
        if not locations.scheme(path) and os.path.isfile(path) and os.path.getsize(path) < _LFS_POINTER_BYTES:
            if text.is_lfs_pointer(pathlib.Path(path).read_bytes()):
                raise RequestError(f"{path} is {text.LFS_POINTER}")


def contents(input: Input, context: Context) -> str:
    """A few words on an input in which no sample was found."""
    files: Iterable[str] = ()
    if input.format in ("folder", "frames"):
        files = itertools.islice(files_under(input.url), 10)
    elif input.format == "zip" and locations.scheme(input.url) != "pipe":
        files = ZipFile(input.url, context.access, context.name_encoding).first_names(10)
    names = [posixpath.basename(path) for path in files]
    if input.format == "zip" and any(map(kind_of, names)):
        return f"{', '.join(names)}. Archives and tables inside a zip aren't opened, so unpack it first"
    return ", ".join(names) or "no samples"


def _expand_one(spec: str, format: str | None) -> Iterator[Found]:
    spec = locations.normalise(spec)
    if not spec.removeprefix("pipe:").strip():
        raise RequestError("--input is empty")
    try:
        patterns = [spec] if _exists(spec) else _expand_braces(spec)
    except braceexpand.UnbalancedBracesError:  # type: ignore[attr-defined]
        patterns = [spec]  # They are just text.
    for pattern in patterns:
        kind = locations.scheme(pattern)
        if kind in ("pipe", "http"):
            yield Found(pattern, format or stream_format(pattern))
        elif re.search(r"[*?[]", pattern) and not _exists(pattern):
            yield from _matches(pattern, format)
        else:
            yield from identify(pattern if kind else os.path.abspath(pattern), format, pattern)


def _expand_braces(spec: str) -> list[str]:
    """Counts first. The library holds each whole range in memory, so those are measured before it runs."""
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}", spec)
    lengths = (abs(int(last) - int(first)) // (int(step or 1) or 1) + 1 for first, last, step in ranges)
    if max(lengths, default=0) > _MAX_FILES or any(
        itertools.islice(braceexpand.braceexpand(spec, escape=False), _MAX_FILES, None)
    ):
        raise RequestError(f"the braces in --input name more than {_MAX_FILES:,} files; check their ranges")
    return list(braceexpand.braceexpand(spec, escape=False))


def _exists(url: str) -> bool:
    return not locations.scheme(url) and os.path.lexists(url)


def _matches(pattern: str, format: str | None) -> Iterator[Found]:
    if kind := locations.scheme(pattern):
        system, path = locations.filesystem(pattern)
        urls = [f"{kind}://{match}" for match in system.glob(path)]
        urls = [url for url in urls if not is_hidden(posixpath.basename(url))]
    else:
        urls = [os.path.abspath(match) for match in glob.glob(pattern, recursive=True)]
    urls = sorted(url for url in urls if "__MACOSX" not in url.split("/"))
    if not urls:
        raise RequestError(f"nothing matches {pattern}")
    if format == "frames":  # `*` also matches the captions beside the folders.
        urls = [url for url in urls if locations.is_folder(url)] or urls
    if format not in (None, "folder"):
        chosen = urls
    else:  # `*` also matches sidecars, READMEs and statistics.
        main, chosen = main_kind(urls)
        folders = [u for u in urls if not kind_of(u) and "**" not in pattern and os.path.isdir(u)]
        if kind_of(pattern) in LAST_RESORTS:
            chosen = urls
        elif not chosen or main in LAST_RESORTS:
            chosen = [url for url in urls if locations.is_folder(url)] or chosen or urls
        chosen = sorted({*chosen, *folders})
        if not format:
            yield from left_out(urls, chosen)
    for url in chosen:
        yield from identify(url, format, url)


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


def stream_format(url: str) -> str:
    """A command may name other files than the one that it prints, as in `curl -K options.txt`."""
    words = [word.partition("?")[0] for word in re.split(r"[\s'\"|;]+", url) if word]
    kinds = [kind for kind in map(kind_of, words) if kind and kind != LOOSE]
    if sure := [kind for kind in kinds if kind not in LAST_RESORTS]:
        return sure[0]
    operands = [word for word in words[1:] if not word.startswith("-") and re.search(r"[./]", word)]
    is_only_file = (
        _PRINTS_ONE_FILE.match(url) and len(operands) == 1 and not re.search(r"[|;<$]| -[Ki] ", url)
    )
    return kinds[0] if kinds and (is_only_file or locations.scheme(url) == "http") else "webdataset"


def identify(url: str, format: str | None, given: str) -> Iterator[Found]:
    kind = kind_of(url)
    # A name that announces a file spares a remote store one request a shard.
    if (not kind or not locations.scheme(url)) and locations.is_folder(url):
        yield from _inside(url.rstrip("/") or "/", format)
    elif format and FORMATS[format].extensions:
        yield Found(url, format)
    elif kind and (kind != LOOSE or locations.scheme(url) or locations.local_status(url, follow_links=False)):
        yield Found(url, kind)
    else:
        yield Found(url, _sniff(url, given))


def _head(url: str, count: int) -> bytes:
    with streams.open_uncached(url, timeout=300) as file:
        return streams.decompressed(file).read(count)


def _sniff(url: str, given: str) -> str:
    try:
        head = _head(url, 512)
    except FileNotFoundError:
        raise RequestError(f"there is no file or folder {given}") from None
    if head[257:262] == b"ustar":
        return "webdataset"
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"\x89HDF"):
        return "hdf5"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if head.lstrip().startswith((b"{", b"[")):
        return "jsonl" if head.lstrip().startswith(b"{") else "json"
    if ".array_record" in url:
        raise RequestError(f"{given} is one shard of a dataset; give its folder as --input")
    if head.startswith(NPY_START):
        raise RequestError(
            f"{given} is one array. Give a folder with a .npy file for each sample, or a table with a row "
            "for each, such as an HDF5 file"
        )
    if head.startswith(b"PK"):
        if b"[Content_Types].xml" in head or url.lower().endswith((".xlsx", ".xlsm", ".ods", ".numbers")):
            raise RequestError(f"{given} is a spreadsheet workbook; save it as CSV")
        return "zip"
    raise RequestError(
        f"can't tell the format of {given}; give --input_format, one of {', '.join(NAMED_FORMATS)}"
    )


def _inside(folder: str, format: str | None) -> Iterator[Found]:
    """A folder is a dataset, a tree of pictures, or a place where shards or tables are kept."""
    store = Store(folder)
    names = set(store.names())
    if format and not FORMATS[format].extensions:
        yield Found(folder, format)
    elif PROGRESS in names or read_manifest(store):
        yield Found(folder, "converted")
    elif {"dataset_info.json", "features.json"} <= names:
        yield Found(folder, "tfds")
    elif not format and are_npy_folders(names):
        yield Found(folder, "npy")
    elif "dataset_dict.json" in names and format in (None, "arrow"):
        for split in _saved_list(folder, "dataset_dict.json", "splits"):
            files = _saved_files(locations.join(folder, split))
            yield from (Found(url, "arrow", split) for url in files)
    else:
        yield from _among_files(folder, format)


def _among_files(folder: str, format: str | None) -> Iterator[Found]:
    rest = files_under(folder)
    files = list(itertools.islice(rest, _FILES_TO_JUDGE_A_FOLDER))
    if prepared := [posixpath.dirname(url) for url in files if url.endswith("/features.json")]:
        if len(prepared) == 1 and any(".array_record-" in url or ".tfrecord-" in url for url in files):
            yield from _inside(prepared[0], format)
            return
    kind = format or main_kind(files)[0]
    is_in_doubt = not format and kind in (None, *LAST_RESORTS)
    for url in rest if kind != LOOSE else ():
        if is_in_doubt and kind_of(url) == LOOSE:  # The first thousand files were sidecars.
            kind, is_in_doubt = LOOSE, False
            break
        files.append(url)
    kind, chosen = main_kind(files) if is_in_doubt else (kind, [url for url in files if kind_of(url) == kind])
    has_metadata = any(posixpath.basename(url) in METADATA_FILES for url in files)
    has_zips = any(kind_of(url) == "zip" for url in files)
    if kind is None or kind == LOOSE:
        yield Found(folder, "folder")
    elif not chosen:
        raise RequestError(f"{folder} holds no {kind} files")
    elif has_zips and has_metadata and (kind == "zip" or (not format and _are_metadata(chosen))):
        yield Found(folder, "zips_with_metadata")
    elif kind == "arrow":
        yield from (Found(url, kind) for url in _arrow_files(chosen, files))
    else:
        yield from (Found(url, kind) for url in chosen)
        if not format:
            yield from left_out(files, chosen)


def left_out(urls: list[str], chosen: list[str]) -> Iterator[Found]:
    """The other `urls` that may hold samples, and aren't what usually lies beside data like `chosen`."""
    kinds = {kind_of(url) or LOOSE for url in chosen}
    rivals = {"webdataset", "zip"}
    if kinds & {"csv", "tsv", "jsonl", "json", "txt"}:  # Their paths may lead into a zip.
        rivals.remove("zip")
    if LOOSE not in kinds:
        rivals |= {"parquet", "arrow", "csv", "tsv", "jsonl"}
    if "webdataset" in kinds:
        rivals.add(LOOSE)
    stems = {_stem(url) for url in chosen}  # img2dataset leaves a table beside each tar.
    others = [
        url
        for url in urls
        if (kind := kind_of(url)) in rivals - kinds
        and (kind in ("webdataset", "zip") or _stem(url) not in stems)
    ]
    is_front_page = sum(kind_of(url) == LOOSE for url in others) < _PICTURES_OF_A_FRONT_PAGE
    return (Found(url, LEFT_OUT) for url in others if not (is_front_page and kind_of(url) == LOOSE))


def _stem(url: str) -> str:
    return re.sub(r"\.\w+(\.(gz|bz2|xz|zst))?$", "", url)


def _are_metadata(tables: list[str]) -> bool:
    """A `metadata.csv` of URLs is itself the data, whatever zip lies beside it."""
    if not all(posixpath.basename(url) in METADATA_FILES for url in tables):
        return False
    head = b"" if tables[0].endswith(".parquet") else _head(tables[0], 1 << 12)
    return b"file_name" in head or not re.search(rb"https?:", head)


def _arrow_files(arrows: list[str], files: list[str]) -> Iterator[str]:
    """In a folder that `save_to_disk` wrote, those that it lists. `map` leaves caches beside them."""
    states = {url for url in files if url.endswith("/state.json")}
    for folder, inside in itertools.groupby(sorted(arrows, key=posixpath.dirname), posixpath.dirname):
        yield from _saved_files(folder) if f"{folder}/state.json" in states else inside


def _saved_files(folder: str) -> list[str]:
    return [locations.join(folder, name) for name in _saved_list(folder, "state.json", "_data_files")]


def _saved_list(folder: str, file: str, key: str) -> list[str]:
    """The names of splits or files that the `datasets` library wrote into `file`."""
    try:
        items = json.loads(Store(folder).read(file) or b"")[key]
        names = [item["filename"] if isinstance(item, dict) else item for item in items]
        if names and all("/" not in name and name != ".." for name in names):
            return names
    except (ValueError, KeyError, TypeError):
        pass
    raise RequestError(
        f"{locations.join(folder, file)} doesn't list the parts of a saved dataset; save it again, "
        "or give its .arrow files as --input"
    )


def main_kind(urls: list[str]) -> tuple[str | None, list[str]]:
    """Pictures or tars, whichever weigh more, and only then tables: img2dataset leaves one beside each."""
    kinds = collections.defaultdict(list)
    for url in urls:
        if kind := kind_of(url):
            kinds[kind].append(url)
    rivals = [kind for kind in (LOOSE, "webdataset") if kind in kinds]
    if rivals == [LOOSE] and len(kinds[LOOSE]) < _PICTURES_OF_A_FRONT_PAGE:
        # A Hub repository: the data in parquet or Arrow files, and a picture or two for its front page.
        if not any(url.endswith(METADATA_FILES) or re.search(r"/\d+\.parquet$", url) for url in urls):
            rivals += [kind for kind in ("parquet", "arrow") if kind in kinds][:1]
    if len(rivals) > 1:
        rivals.sort(key=lambda kind: -sum(locations.size_of(url) or 0 for url in kinds[kind][:1000]))
    for kind in (*rivals, *(name for name in FORMATS if name not in LAST_RESORTS), "zip"):
        if kind in kinds:
            return kind, kinds[kind]
    for kind in ("json", "txt"):
        candidates = [url for url in kinds[kind] if not _NON_DATA_FILES.fullmatch(posixpath.basename(url))]
        if any(_lists_pictures(url, kind) for url in candidates[:20]):
            return kind, [url for url in candidates if _lists_pictures(url, kind)]
    return ("hdf5", kinds["hdf5"]) if kinds["hdf5"] else (None, [])


def _lists_pictures(url: str, kind: str) -> bool:
    """Whether a .json or .txt file is evidently data: rows that name pictures, not notes or a caption."""
    try:
        head = _head(url, 1 << 14)
    except (OSError, EOFError):
        return False
    start = head.decode("utf-8-sig", errors="replace").strip()
    endings = "|".join(sorted(MEDIA))
    if kind == "txt":
        first = start.splitlines()[0] if start else ""
        return bool(re.fullmatch(rf"https?://\S+\s*|.*\.({endings})(\s+\d+)?\s*", first, re.I))
    is_rows = start.startswith("[") or re.match(r"\{.*\}\s*\n\s*\{", start) or '"images"' in start
    return bool(is_rows and re.search(rf'\.({endings})"|"https?:', start, re.I))
