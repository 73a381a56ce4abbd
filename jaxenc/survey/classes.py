"""Which folders or archives are classes, and the job's list of classes, whose order gives the labels."""

import collections
import contextlib
import os
import posixpath
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jaxenc import text
from jaxenc.errors import RequestError, UnitError, describe
from jaxenc.sources import labels, splits
from jaxenc.sources.base import Context, Input, Source, SplitChoice, comparable, damage_as
from jaxenc.sources.folder import Folder
from jaxenc.sources.grouping import is_hidden
from jaxenc.sources.tar.source import WebDataset
from jaxenc.sources.trees import Walk, open_tree
from jaxenc.storage import locations, streams
from jaxenc.storage.failures import AccessDenied
from jaxenc.wording import counted

KEEP_THEIR_NUMBERS = ("tfds", "converted")
"""The formats whose labels and shards stay as they are."""
_MAX_LIST_BYTES = 64 << 20


class Places(NamedTuple):
    """The classes that an input's folders or archives are named after."""

    names: Collection[str] = ()
    class_root: str | None = None
    """For its units. `--labels` needs none."""
    is_lone: bool = False
    """Whether there is just one folder, which is a class only if other inputs have it too."""


def by_place(source: Source, chosen: SplitChoice | None, *, labels_are_joined: bool) -> Places:
    context = source.context
    outer = source.outer_listing if isinstance(source, WebDataset) and context.nested else None
    if outer and outer.damage and not context.listed_classes:
        raise UnitError(
            f"{outer.damage}, so its classes can't be numbered. Download it again, or give --classes"
        )
    if source.damage():
        return Places()
    if context.labels == "shard":
        return Places(set(map(labels.of_archive, source.archive_names())))
    if context.labels == "folder":
        return Places(_of_own_folders(source))
    if isinstance(source, Folder) and not source.census.has_metadata:
        return _of_first_folders(source, chosen, labels_are_joined)
    if outer:
        names = set(map(labels.of_archive, outer.with_pictures))
        look_so = _are_wordnet_ids(names) if labels_are_joined else look_like_classes(names)
        return Places(names, "") if look_so or _are_listed(names, source) else Places()
    return Places()


def _are_listed(names: set[str], source: Source) -> bool:
    return bool(names) and set(map(comparable, names)) <= set(source.context.listed_classes)


def _in_any_split(folders: Iterable[str], source: Source) -> list[str]:
    """Those of `folders` whose classes are numbered. Beside a chosen split, one in none is no class."""
    folders, wanted = list(folders), None if source.input.split else source.context.split
    return [folder for folder in folders if wanted and splits.of_folder(folder, wanted)] or folders


def _of_own_folders(source: Source) -> set[str]:
    """For `--labels=folder`."""
    source.context.progress.start(f"finding the classes in {source.input.name}", "sample")
    advice = "so its classes can't be numbered. Repair it, or give --classes"
    with damage_as(lambda how: UnitError(f"{source.input.name}: {how}, {advice}")):
        if source.context.listed_classes:
            found = source.folders_if_cheap() or ()
        else:
            found = [*source.folders(), *_in_sibling_splits(source)]
    folders = set(_in_any_split(found, source))
    kept = among_classes(folders)
    above = set(map(posixpath.dirname, kept)) - {""}  # As a class, it would claim the kept folders.
    names = {labels.of_folder(labels.named_folder(it, source.input)) for it in folders - kept - above}
    return {name for name in names if name and not labels.is_generic(name)} | set(
        map(posixpath.basename, kept)
    )


def among_classes(folders: Iterable[str]) -> set[str]:
    """Those `folders` that `labels.of_folder` passes over, though their siblings are classes.

    Beside `voc/bus` and `voc/car`, they are `voc/train` and `voc/unknown`.
    """
    by_parent: dict[str, set[str]] = collections.defaultdict(set)
    for folder in filter(None, folders):
        by_parent[posixpath.dirname(folder)].add(posixpath.basename(folder))
    found: set[str] = set()
    for parent, names in by_parent.items():
        like_splits = set(filter(splits.is_split_folder, names))
        generic = set(filter(labels.is_generic, names))
        ordinary = [name for name in names - generic if not splits.suspected(name)]
        if len(ordinary) > max(1, len(like_splits)):
            found.update(posixpath.join(parent, name) for name in like_splits | generic)
    return found


def _of_first_folders(source: Folder, chosen: SplitChoice | None, labels_are_joined: bool) -> Places:
    counts, input, log = source.census.counts, source.input, source.context.progress.log
    top = _wrapping_folder(counts) if input.format == "zip" else ""

    def inside(folder: str) -> str:
        return f"{folder}/".removeprefix(top).rstrip("/")

    own = _of_tree(map(inside, _in_any_split(counts, source)))
    names = own | _of_tree(_in_sibling_splits(source))
    is_listed = _are_listed(names, source)
    if not names or _is_from_img2dataset(source, own) or (labels_are_joined and not is_listed):
        return Places()
    if len(names) < 2 and not is_listed:
        return Places(names, top, is_lone=True)
    if names != own:
        log(
            f"{input.name} lacks {counted(len(names - own), 'class', 'classes')} that the splits beside it "
            "have. Its classes are numbered over all of them."
        )
    known = set(map(comparable, names))
    if lost := [
        it for it in counts if splits.takes_folder(chosen, it) and not labels.in_tree(inside(it), known)
    ]:
        log(
            f"There is no label for {counted(sum(counts[it] for it in lost), 'picture')} outside the class "
            f"folders, such as those in {posixpath.join(input.name, lost[0])}."
        )
    return Places(names, top)


def _wrapping_folder(folders: Iterable[str]) -> str:
    """`zip -r pets.zip pets` puts `pets/` before every class."""
    paths = [f"{folder}/" for folder in folders]
    shared = os.path.commonprefix(paths)  # noqa: RUF071 - It is cut at a slash.
    if len(paths) == 1:  # The last folder may be a class that other inputs have too.
        shared = shared[:-1]
    return shared[: shared.rfind("/") + 1].lstrip("/")


def _of_tree(folders: Iterable[str]) -> set[str]:
    """The classes of a tree whose pictures lie in `folders`: on each path, the first that is no split."""
    by_split: dict[str, set[str]] = collections.defaultdict(set)
    parents_of_train = set()
    for folder in folders:
        names = folder.split("/")
        at = next((i for i, name in enumerate(names) if not splits.is_split_folder(name)), None)
        if at is not None and names[at]:
            by_split["/".join(names[:at])].add(names[at])
        elif names[-1] == "train":
            parents_of_train.add("/".join(names[:-1]))
    found: set[str] = set()
    for split, inside in by_split.items():
        # The only folder in `test/` may just be where its unlabelled pictures are.
        if not (split and len(inside) == 1 and labels.is_generic(min(inside))):
            found |= inside
        # Between `tractor/` and `trout/`, `train/` is a class.
        if split in parents_of_train and len(inside) > 1:
            found.add("train")
    return found


def _in_sibling_splits(source: Source) -> list[str]:
    """For an input such as `data/val`, the class folders that only `data/train` and its like have."""
    parent, name = posixpath.split(source.input.url)
    if source.input.format != "folder" or source.input.only is not None or not splits.is_split_folder(name):
        return []
    own, found = {folder.partition("/")[0] for folder in source.folders()} - {""}, []
    with contextlib.suppress(AccessDenied):
        for split in _subfolders(parent) if own else ():
            if split == name or not splits.is_split_folder(split):
                continue
            url = locations.join(parent, split)
            theirs = {text.from_file_name(folder): folder for folder in _subfolders(url)}
            walk = Walk(open_tree(url), None, source.context.progress, source.context.encoded_field)
            for new in sorted(theirs.keys() - own) if own & theirs.keys() else ():
                if first := next(walk.groups(f"{theirs[new]}/", f"{theirs[new]}0"), None):
                    found.append(text.from_file_name(first[0].rpartition("/")[0]))
    return found


def _subfolders(url: str) -> list[str]:
    return [name for name, is_folder in locations.list_folder(url) if is_folder and not is_hidden(name)]


def _is_from_img2dataset(source: Folder, folders: set[str]) -> bool:
    """Its numbered folders are shards, not classes."""
    if not any(folder.isdigit() for folder in folders):
        return False
    names = {entry.path for entry in source.walk.tree.list("")[0]}
    if any(f"{folder}_stats.json" in names or f"{folder}.parquet" in names for folder in folders):
        return True
    return bool(re.match(r"(\d{5,})/\1\d+\.", next(source.walk.groups())[0]))


def _are_wordnet_ids(names: Collection[str]) -> bool:
    return bool(names) and all(re.fullmatch(r"n\d+", name) for name in names)


def look_like_classes(names: Collection[str]) -> bool:
    """`cat` and `dog` do, as do WordNet's ids. `shard-000` and `shard-001`, or `train` and `val`, don't."""
    words = {re.sub(r"[0-9a-f]{8,}|[\d\W_]", "", splits.without_split(name)).lower() for name in names}
    return _are_wordnet_ids(names) or sum(bool(word) and not labels.is_generic(word) for word in words) > 1


def read_list(url: str, encoding: str | None, timeout: float) -> tuple[str, ...]:
    """The names in a `--classes` file. A line's number is its label, so no line may be left to guessing."""
    try:
        with streams.open_uncached(url, timeout) as file:
            data = file.read(_MAX_LIST_BYTES + 1)
        if len(data) > _MAX_LIST_BYTES:
            raise ValueError("it is too large to be a list of names")
        lines = re.split(r"\r*\n|\r", text.decode(data, encoding).rstrip("\x1a"))
    except (FileNotFoundError, IsADirectoryError, PermissionError, ValueError) as error:
        reason = getattr(error, "strerror", None) or describe(error).removeprefix("ValueError: ")
        raise RequestError(f"--classes={locations.public_name(url)}: {reason}") from None
    names = [comparable(line.replace("\ufeff", "")) for line in lines]
    while names and not names[-1]:
        names.pop()
    if not names:
        raise RequestError("--classes: the file is empty; give the class names, one a line")
    if "" in names:
        raise RequestError(
            f"--classes: line {names.index('') + 1} is empty. A class's label is the number of its line, "
            "from 0, so remove the line or put a name in it"
        )
    if names[0][0] in "[{" and names[-1][-1] in "]}":
        raise RequestError("--classes: the file looks like JSON; give the class names, one a line")
    if all(re.match(r"n\d{8}[\s,]", name) for name in names):  # ImageNet's `n01440764 tench, Tinca tinca`
        return tuple(name[:9] for name in names)
    return tuple(names)


def numbered(by_place: set[str], stated: dict[tuple[str, ...], Input], context: Context) -> list[str]:
    """`by_place` are the names of folders or archives; `stated` the lists that inputs have of their own."""
    log, listed = context.progress.log, context.listed_classes
    if context.labels and not by_place and not listed:
        raise RequestError(f"--labels={context.labels}: no picture lies in a folder that could be its class")
    if not listed:
        names = sorted(by_place) or list(next(iter(stated), ()))
        for own, input in stated.items():
            if list(own) != names[: len(own)] and input.format in KEEP_THEIR_NUMBERS:
                raise RequestError(
                    f"{input.name} numbers its classes otherwise than the other inputs do. Encode it apart, "
                    "and merge the datasets with `jaxenc rewrite`, which matches classes by name"
                )
            known = set(names)
            names += [name for name in own if name not in known]
        return names
    for own, input in stated.items():
        if input.format in KEEP_THEIR_NUMBERS and tuple(map(comparable, own)) != listed[: len(own)]:
            raise RequestError(f"--classes: {input.name} has class names of its own, in another order")
    in_input = {comparable(name) for names in (by_place, *stated) for name in names}
    lines = collections.Counter(listed)
    if missing := sorted(in_input - lines.keys()):
        raise RequestError(
            f"--classes lacks {counted(len(missing), 'class', 'classes')} of the input, such as "
            f"{missing[0]!r}. Its first line is {listed[0][:80]!r}; each line must be one name"
        )
    if twice := sorted(name for name in in_input if lines[name] > 1):
        raise RequestError(f"--classes lists {twice[0]!r} more than once")
    if in_input and (unused := [name for name in listed if name not in in_input]):
        count = counted(len(unused), "name")
        log(f"The input has no class for {count} in --classes, such as {unused[0]!r}.")
    return list(listed)
