"""Which files make up one sample, in a tar or a folder.

Files that share a stem form a group. `k.edited.jpg` has the stem `k` and the middle `edited`; whether
that is a field of `k` or belongs to the key `k.edited` depends on whether neighbouring groups have it.
"""

import collections
import dataclasses
import itertools
import operator
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from jaxenc.sources.sample import CLIPS, MASK_NAMES, MEDIA, PICTURES

MAX_GROUP = 256
"""Members after which a group ends at the next middle: `www.a.jpg`, `www.b.jpg`, ... share one stem."""

_NEIGHBOURS = 16
_PAIR = "+"  # Stands for a middle, where a group has pictures that differ only in their extension.
_SIDECARS = ("txt", "json", "cls")
_CAPTIONS = ("txt", "text", "caption", "prompt")
_SUFFIXES = {"masklabel": "mask", "condlabel": "condlabel"}
"""OneTrainer's `k-masklabel.png` is read as `k.mask.png` is."""
_NOT_A_SAMPLE = re.compile(r"(^|/)(readme|licen[cs]e|copying|notice|notes|credits|changelog)[^/]*$", re.I)
_NEVER_MEDIA = frozenset(
    [*_SIDECARS, *_CAPTIONS, *"npy csv tsv jsonl parquet tar tgz zip gz bz2 xz zst".split()]
)


class NameEnding(NamedTuple):
    """A file's name, less its stem."""

    middle: str
    extension: str
    beside: str = ""
    """`jpg` for `k.jpg.txt`, a sidecar that carries its picture's whole name."""

    @property
    def is_media(self) -> bool:
        return self.extension in MEDIA

    @property
    def member(self) -> str:
        return f"{self.middle}.{self.extension}" if self.middle else self.extension


class _CodesEnding(NameEnding):
    """With `--encoded_field`, the file that makes a sample, as a picture otherwise does."""

    is_media = True


class _SidecarEnding(NameEnding):
    is_media = False


Files = list[tuple[NameEnding, Any]]
"""Each with whatever the source needs to get its bytes."""


class Group(NamedTuple):
    stem: str
    files: Files


def is_hidden(name: str) -> bool:
    return name == "__MACOSX" or (name.startswith(".") and name not in (".", ".."))


def parse_name(path: str) -> tuple[str, NameEnding] | None:
    """The stem and the rest; None for a hidden file."""
    if ("/." in path or path.startswith(".") or "__MACOSX" in path) and any(map(is_hidden, path.split("/"))):
        return None
    folder, slash, name = path.rpartition("/")
    pieces = name.split(".")
    extension = pieces.pop().lower() if len(pieces) > 1 else ""
    middle = beside = ""
    if len(pieces) > 1 and extension not in MEDIA and pieces[-1].lower() in MEDIA:
        beside = pieces.pop().lower()
    if len(pieces) > 1 and pieces[-1][:1].isalpha():
        middle = pieces.pop()
    elif extension in MEDIA and "label" in name:
        before, _, suffix = pieces[-1].rpartition("-")
        if before and suffix in _SUFFIXES:
            pieces[-1], middle = before, _SUFFIXES[suffix]
    return folder + slash + ".".join(pieces), NameEnding(middle, extension, beside)


def composed(stem: str) -> str:
    """macOS spells an accent in a picture's name otherwise than the program that captions it does."""
    return stem if stem.isascii() else unicodedata.normalize("NFC", stem)


def is_documentation(stem: str) -> bool:
    return bool(_NOT_A_SAMPLE.search(stem))


def has_media(files: Files) -> bool:
    return any(part.is_media for part, _ in files)


def has_caption(group: Group) -> bool:
    return any(part.extension in _CAPTIONS for part, _ in group.files) and not is_documentation(group.stem)


def stray_mask(stems: Collection[str]) -> tuple[str, str] | None:
    """Of pictures that lie together, one such as `face_mask` that may be a mask, and its picture `face`."""
    for stem in sorted(stems):
        found = re.fullmatch(r"(.+)[_-]([A-Za-z]+)", stem)
        if found and found[2].lower() in MASK_NAMES and found[1] in stems:
            return stem, found[1]
    return None


def extension_of(path: str) -> str:
    """As ignored files are counted."""
    extension = posixpath.splitext(path)[1].lower()
    return extension if re.fullmatch(r"\.(?=\d*[a-z])[a-z\d]{1,12}", extension) else "other"


def runs(files: Iterable[tuple[str, Any]]) -> Iterator[Group]:
    """Groups neighbouring `(path, payload)` pairs. A name that comes again starts a new group."""
    group, parts = Group("", []), set[NameEnding]()
    for path, payload in files:
        if (parsed := parse_name(path)) is None:
            continue
        stem, part = parsed
        full = len(parts) >= MAX_GROUP and part.middle != group.files[-1][0].middle
        if (stem != group.stem and composed(stem) != composed(group.stem)) or part in parts or full:
            if parts:
                yield group
            group, parts = Group(stem, []), set()
        elif part.is_media and stem != group.stem:
            group = group._replace(stem=stem)
        group.files.append((part, payload))
        parts.add(part)
    if parts:
        yield group


def with_sniffed_media(group: Group, sniff: Callable[[Any], str | None]) -> Group:
    """Finds the pictures of a group in which no extension announces one: `k.image`, or a bare `k`."""
    if has_media(group.files):
        return group
    files = []
    for part, payload in group.files:
        found = None if part.extension in _NEVER_MEDIA else sniff(payload)
        files.append((NameEnding(part.middle, found) if found else part, payload))
    return Group(group.stem, files)


def with_codes_as_media(group: Group, field: str) -> Group:
    """Any .npy file makes a sample, so that one which lacks `field` is accounted for."""
    arrays = [part for part, _ in group.files if part.extension == "npy"]
    codes = [part for part in arrays if field != "npy" and field in (part.middle, part.member)] or arrays
    files: Files = [
        ((_CodesEnding if part in codes else _SidecarEnding)(*part), it) for part, it in group.files
    ]
    return Group(group.stem, files) if codes else group


def with_captioned_file(group: Group) -> Group:
    """A file with a caption is an input whatever it holds, so that it is either decoded or skipped."""
    if has_media(group.files) or not has_caption(group):
        return group
    files = [
        (part if part.middle or part.extension in _NEVER_MEDIA else NameEnding("", "jpg"), payload)
        for part, payload in group.files
    ]
    return Group(group.stem, files)


@dataclasses.dataclass(frozen=True)
class GrouperState:
    """What a grouper has learnt, with which a new one goes on from the next group as the old one would."""

    fields: tuple[str, ...] = ()
    behind: tuple[tuple[str, ...], ...] = ()
    """The unsettled middles of the last few groups."""
    ahead: int = 0
    """How many groups it had read ahead."""


class Grouper:
    """Turns groups into samples, and learns on the way which middles are fields.

    `known` are the middles, or extensions, that are fields for sure. Among `loose` files, which people
    name by hand, a middle must be in half of the neighbours, and `k.jpg` and `k.png` are two samples.
    """

    def __init__(self, known: Iterable[str], *, loose: bool, state: GrouperState | None = None) -> None:
        state = state or GrouperState()
        self._known, self._loose = frozenset(known), loose
        self._fields = {*self._known, *state.fields}
        self._behind = collections.deque(map(set[str], state.behind), maxlen=_NEIGHBOURS)
        self._ahead: collections.deque[Group] = collections.deque()
        self._first_ahead = state.ahead

    def state(self) -> GrouperState:
        """Not for a loose grouper, to which it matters how many neighbours had no middle."""
        behind = (tuple(sorted(middles - self._fields)) for middles in self._behind)
        learnt = tuple(sorted(self._fields - self._known))
        return GrouperState(learnt, tuple(itertools.dropwhile(operator.not_, behind)), len(self._ahead))

    def samples(
        self, groups: Iterable[Group], before_each: Callable[[Group], None] | None = None
    ) -> Iterator[tuple[str, Files]]:
        """The key and files of each sample. A group with neither picture nor clip comes through whole."""
        fields, behind, ahead = self._fields, self._behind, self._ahead
        remaining = iter(groups)
        ahead.extend(itertools.islice(remaining, self._first_ahead))
        while group := (ahead[0] if ahead else next(remaining, None)):
            if before_each:
                before_each(group)
            if ahead:
                ahead.popleft()
            middles = _media_middles(group)
            if unsettled := middles - fields:
                ahead.extend(itertools.islice(remaining, _NEIGHBOURS - len(ahead)))
                others = [*behind, *(_media_middles(other) for other in ahead if other.stem != group.stem)]
                fields.update(middle for middle in unsettled if self._is_field(middle, others))
            if not ahead or ahead[0].stem != group.stem:
                behind.append(middles)
            yield from _split(group, middles, fields)

    def _is_field(self, middle: str, neighbours: list[set[str]]) -> bool:
        if middle.lower() in MASK_NAMES or middle in _SUFFIXES:
            return True
        count = sum(middle in other for other in neighbours)
        if count and self._loose:
            return middle != _PAIR and 2 * (count + 1) > len(neighbours)
        return count > 0


def _media_middles(group: Group) -> set[str]:
    middles, bare = set(), 0
    for part, _ in group.files:
        if part.middle and part.is_media:
            middles.add(part.middle)
        elif part.extension in PICTURES:
            bare += 1
    return middles | {_PAIR} if bare > 1 else middles


def _split(group: Group, middles: set[str], fields: set[str]) -> Iterator[tuple[str, Files]]:
    """Gives the pictures whose middles belong to their keys samples of their own."""
    stem, files = group
    own = middles - fields - {_PAIR}
    if middles:
        if len({part.middle for part, _ in files}) == 1 and any(p.extension in _SIDECARS for p, _ in files):
            own = middles - {_PAIR}  # `example.com.jpg` beside `example.com.txt`
        rest = [part for part, _ in files if part.middle not in own]
        if rest and len(own) <= 3 and not any(part.is_media for part in rest):
            own = set()  # `k.image.jpg` beside `k.caption.txt`, with no neighbour to go by
    by_key: dict[str, Files] = {}
    for part, payload in sorted(files, key=lambda file: not file[0].is_media) if own else files:
        if part.middle in own:
            by_key.setdefault(f"{stem}.{part.middle}", []).append((part._replace(middle=""), payload))
        else:
            by_key.setdefault(stem, []).append((part, payload))
    for key, together in by_key.items():
        for one in _one_of_each(together, fields):
            yield key, one


def _one_of_each(files: Files, fields: set[str]) -> Iterator[Files]:
    """`k.jpg` and `k.png` are two samples that share their sidecars, unless such pairs are the rule."""
    media = [file for file in files if file[0].is_media and not file[0].middle]
    clips = sum(part.extension in CLIPS for part, _ in media)
    extensions = {part.extension for part, _ in media}
    paired = len(extensions) == len(media) and (_PAIR in fields or extensions & fields) and clips < 2
    if paired or (clips < 2 and len(media) - clips < 2):
        yield files
        return
    shared = [file for file in files if file not in media]
    for part, payload in media:
        yield [(part, payload), *(file for file in shared if file[0].beside in ("", part.extension))]
