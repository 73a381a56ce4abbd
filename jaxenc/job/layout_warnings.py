"""What an input's folders and file names suggest the request overlooks: splits, labels and masks."""

import contextlib
import dataclasses
import os
import posixpath
import shlex
from collections.abc import Iterator

from jaxenc.errors import RequestError, SampleError, UnitError
from jaxenc.pipeline.input_settings import InputSettings
from jaxenc.pipeline.read import Reader, Tally
from jaxenc.sources import classes, splits
from jaxenc.sources.base import Context, Input
from jaxenc.sources.formats import plain_source
from jaxenc.sources.planning import Contents
from jaxenc.sources.sample import MASK_NAMES, Sample
from jaxenc.storage import locations
from jaxenc.transforms.fields import FieldView

_MAP_FOLDERS = dict.fromkeys(
    MASK_NAMES | {"annotations", "segmentations", "segmentationclass", "gtfine", "trimaps"}, "mask"
) | dict.fromkeys(("depth", "depths"), "depth")
_ARCHIVES = ("webdataset", "zip")
_ROWS_TO_FIND_A_SPLIT = 20_000


def add_folders_of_tars(
    contents: Contents, inputs: list[Input], samples: list[Sample], context: Context
) -> None:
    """Lists the folders in the first and last few tars, if the first samples show that there are any."""
    if samples and not any(folder and not folder.isdigit() for folder in map(Sample.folder, samples)):
        if not context.split:
            return
    tars = [index for index, input in enumerate(inputs) if input.format == "webdataset"]
    for index in dict.fromkeys(tars[:2] + tars[-2:]):
        context.progress.start(f"looking through {inputs[index].name}", "sample")
        if (folders := plain_source(inputs[index], context).folders_if_cheap()) is not None:
            contents.folders[index] = set(folders)


def require_split(wanted: str, inputs: list[Input], contents: Contents) -> None:
    """For a request that gave no sample."""
    if any(unit.note("split") for unit in contents.units):
        raise splits.no_such_split(wanted, _splits_seen(inputs, contents, wanted))


def warnings(
    reading: InputSettings, inputs: list[Input], contents: Contents, samples: list[Sample]
) -> Iterator[str]:
    in_first = {sample.folder() for sample in samples if not sample.problem}
    folders = in_first.union(*contents.folders.values())
    at_top = (inputs[index] for index, own in contents.folders.items() if "" in own and len(inputs) > 1)
    folders.update(input.name for input in at_top if input.format == "folder")  # As from --input='data/*'.
    yield from _of_splits(reading, inputs, contents, samples)
    masks = list(_of_mask_folders(inputs, contents))
    yield from masks
    if _values(samples, "label") or reading.labels:
        return
    if reading.classes:
        yield "--classes names the labels, but the first samples have none; see --labels and --join"
    elif not contents.classes and not masks:
        yield from _of_lost_labels(inputs, folders, samples, is_whole=bool(contents.folders))


def _values(samples: list[Sample], name: str) -> list[object]:
    values = []
    for sample in samples:
        with contextlib.suppress(SampleError):
            values.append(FieldView(sample, None).lookup(name))
    return [value for value in values if value is not None]


def _splits_seen(inputs: list[Input], contents: Contents, wanted: str | None) -> set[str]:
    seen = set(contents.archive_splits)
    for index, own in enumerate(splits.of_inputs(inputs, wanted)):
        inside = splits.found_in(contents.folders.get(index, ()), wanted)
        seen |= {own} if own and len(inside) < 2 else inside
    return seen


def _of_splits(
    reading: InputSettings, inputs: list[Input], contents: Contents, samples: list[Sample]
) -> Iterator[str]:
    wanted = reading.input_split
    seen = _splits_seen(inputs, contents, wanted)
    in_paths = splits.found_in(map(Sample.folder, samples)) if not seen else set()
    in_column = {value for value in _values(samples, "split") if isinstance(value, str)}
    if "split" in reading.names_used() or not any(map(splits.is_split_folder, in_column)):
        in_column = set()
    elif not splits.are_several(in_column) and reading.limit is None:
        in_column |= _splits_in_last_rows(reading, inputs, contents)
    has_effect = seen or any(unit.note("split") for unit in contents.units if in_paths)
    if wanted and not has_effect and not any(input.format == "tfds" for input in inputs):
        if not all(splits.is_same(name, wanted) for name in in_paths | in_column):
            raise RequestError(
                f"--input_split={wanted} goes by the names of the input's folders and files, but the rows "
                f"are of {splits.listed(in_paths | in_column)}. Pick them with --where, as in "
                f"--where=\"split == '{wanted}'\", or give the pictures' folder as --input"
            )
        yield f"--input_split={wanted}: no folder or file is named after a split, so all is encoded"
    folders = [*map(Sample.folder, samples)] if not contents.folders and not seen else []
    for index, own in contents.folders.items():
        name = inputs[index].name if inputs[index].format == "folder" and len(inputs) > 1 else ""
        folders += [posixpath.join(name, folder) for folder in own]
    suspected = {split for split in map(splits.suspected, folders) if split}
    merged = seen | in_paths | (suspected if splits.are_several(suspected) else set())
    if wanted is None and splits.are_several(merged):
        yield (
            f"the splits {splits.listed(merged)} are merged into one dataset. "
            "Give --input_split=NAME to encode one of them"
        )
    if splits.are_several(in_column):
        yield (
            f"the field `split` holds {splits.listed(in_column)}, which are merged into one dataset. "
            "--input_split goes by names of files; give --where=\"split == 'train'\" to encode one"
        )


def _splits_in_last_rows(reading: InputSettings, inputs: list[Input], contents: Contents) -> set[str]:
    """The field `split` in the last unit. In a table that is sorted by it, the first rows all agree."""
    reader = Reader(inputs, reading.context(classes=contents.classes, salvage=True))
    last, found = dataclasses.replace(contents.units[-1], limit=_ROWS_TO_FIND_A_SPLIT), set[str]()
    with contextlib.suppress(UnitError):  # The job reports it when it gets there.
        for sample in reader.samples(len(contents.units) - 1, last, Tally()):
            found.update(value for value in _values([sample], "split") if isinstance(value, str))
    return found


def _of_mask_folders(inputs: list[Input], contents: Contents) -> Iterator[str]:
    """`images/` beside `masks/`, directly or with the same splits or classes inside each."""
    for index, folders in contents.folders.items():
        paths = {
            "/".join(names[:depth]) for f in folders for names in [f.split("/")] for depth in range(1, 4)
        }
        for path in sorted(paths):
            parent, name = posixpath.split(path)
            field = _MAP_FOLDERS.get(name.lower())
            beside = [p for p in paths if field and posixpath.dirname(p) == parent and p != path]
            beside = [p for p in beside if p and posixpath.basename(p).lower() not in _MAP_FOLDERS]
            if not field or not 0 < len(beside) < 5:
                continue
            pictures = min(beside, key=lambda p: (not classes.is_generic(posixpath.basename(p)), p))
            input, unpack = inputs[index], "To pair them,"
            root = input.url if locations.scheme(input.url) else os.path.relpath(input.url)
            if input.format != "folder":
                root, unpack = "", "To pair them, unpack the archive and"
            flags = [
                f"--input={posixpath.join(root, pictures)}",
                f"--join={field}={posixpath.join(root, path)}",
            ]
            yield (
                f"{path}/ looks like a mask or a map for each picture in {pictures}/, but its files will be "
                f"encoded as pictures of their own. {unpack} give {shlex.join(flags)} --mask_fields={field}"
            )
            return


def _of_lost_labels(
    inputs: list[Input], folders: set[str], samples: list[Sample], *, is_whole: bool
) -> Iterator[str]:
    names = sorted(
        {name for name in map(classes.of_folder, folders) if name and not classes.is_generic(name)}
    )
    are_digits = len(names) > 1 and all(name.isdigit() and len(name) < 3 for name in names)
    has_captions = bool(_values(samples, "caption"))
    # The first samples of a stream all lie in its first class, such as `train/dog/`.
    may_be_first = not is_whole and len(names) == 1 and names[0].isalpha() and any("/" in f for f in folders)
    is_table = not any(sample.members for sample in samples)
    if classes.look_like_classes(names) or are_digits or (may_be_first and not has_captions and not is_table):
        if not (is_table and has_captions):
            yield (
                f"the pictures lie in folders such as {', '.join(names[:3])}, but get no label. "
                "If those are their classes, give --labels=folder"
            )
            return
    archives = [classes.of_archive(input.name) for input in inputs if input.format in _ARCHIVES]
    if len(archives) > 1 and classes.look_like_classes(archives) and not has_captions:
        yield (
            f"the pictures get no label. If archives such as {', '.join(archives[:3])} are their classes, "
            "give --labels=shard"
        )
