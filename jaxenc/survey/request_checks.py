"""What the first samples give away: mistakes in the flags, and labels or masks that they overlook."""

import contextlib
import dataclasses
import os
import posixpath
import shlex
from collections.abc import Callable, Iterator

from jaxenc.errors import RequestError, SampleError, UnitError
from jaxenc.fetch import cells
from jaxenc.sources import grouping, labels
from jaxenc.sources.base import Input
from jaxenc.sources.sample import MASK_NAMES, Sample
from jaxenc.storage import locations
from jaxenc.survey.classes import look_like_classes
from jaxenc.survey.first_samples import FirstLook, name_hint, values_of
from jaxenc.survey.settings import InputSettings
from jaxenc.transforms import media
from jaxenc.transforms.fields import Fields, FieldView
from jaxenc.transforms.layout import Layout, MediaField
from jaxenc.transforms.shared_crop import have_one_aspect
from jaxenc.transforms.video import clip_times
from jaxenc.transforms.where import Incomparable

_CLASSES_SHOWN = 10
_MASK_FOLDERS = "annotations segmentations segmentationclass segmentationobject gtfine trimaps ground_truth"
_MAP_FOLDERS = (
    dict.fromkeys([*MASK_NAMES, *_MASK_FOLDERS.split(), "groundtruth", "gt"], "mask")
    | dict.fromkeys(("depth", "depths"), "depth")
    | {"normals": "normals"}
)


def numbered(classes: list[str]) -> str:
    shown = ", ".join(f"{label} is {name}" for label, name in enumerate(classes[:_CLASSES_SHOWN]))
    return f"{shown}, and so on to {len(classes) - 1}" if len(classes) > _CLASSES_SHOWN else shown


def require_comparable(reading: InputSettings, samples: list[Sample], classes: list[str]) -> None:
    """A sample that can't be compared is skipped. If none can, the `--where` itself is wrong."""
    condition, failure = reading.condition(), None
    if condition is None:
        return
    for sample in samples:
        try:
            if not sample.problem:
                condition.holds(FieldView(sample, reading.text_encoding).lookup)
                return
        except Incomparable as error:
            failure = failure or error
        except SampleError:
            continue
    if failure:
        hint = f". Labels are numbers: {numbered(classes)}" if classes and "label" in condition.names else ""
        raise RequestError(f"{failure}{hint}")


def require_no_times(reading: InputSettings, fields: Fields, clips: list[Sample]) -> None:
    """For a job without `--clip_times`. A later clip that has times is skipped."""
    for sample in clips:
        if problem := clip_times.unused_times(FieldView(sample, reading.text_encoding), fields):
            raise RequestError(f"the sample {sample.key}: {problem}")


def require_no_stray_maps(
    reading: InputSettings, fields: Fields, samples: list[Sample], layout: Layout
) -> None:
    """A later sample that has such an array is skipped."""
    for sample in samples:
        with contextlib.suppress(SampleError):
            taken = [field.source for field in layout.roles(sample).fields]
            view = FieldView(sample, reading.text_encoding, taken)
            for name in view.sources:
                if problem := fields.uncropped_map(view, name):
                    raise RequestError(f"the sample {sample.key}: {problem}")


def require_pairs_in_line(
    samples: list[Sample], layout: Layout, size: Callable[[Sample, MediaField], tuple[int, int]]
) -> None:
    """A sample whose pictures can't share a crop is skipped. If none's can, the flags are wrong."""
    found = []
    for sample in (it for it in samples if not it.problem):
        try:
            roles = layout.roles(sample)
            first, *others = (it for it in (*roles.images, *roles.controls) if not it.is_reference)
            places = cells.locations_of(media.references(sample, layout, None), sample)
            if not others or any(locations.scheme(place.url) for place in places.values()):
                return
            files = {name: cells.read(place) for name, place in places.items()}
            read = dataclasses.replace(sample, fetched=sample.fetched | files)
            unlike = [it.name for it in others if not have_one_aspect(size(read, it), size(read, first))]
        except (SampleError, UnitError, OSError):  # The job will say what is wrong with it.
            return
        if not unlike:
            return
        found.append((unlike[0], first.name))
    if found:
        other, own = found[0]
        raise RequestError(
            f"none of the first samples' pictures can share a crop: {other} has another aspect ratio than "
            f"{own}. If they needn't line up, name one in --reference_fields. To skip all such samples, "
            "give --max_loss=1"
        )


def field_warnings(fields: Fields, samples: list[Sample], layout: Layout) -> Iterator[str]:
    """Of flags that may have no effect. These aren't errors, since a field may first appear later."""
    seen = dict.fromkeys(name for sample in samples for name in FieldView(sample, None).sources)
    known = {"key", "input_ids", "source_shard", "image", "video", *layout.images, *layout.masks}
    known |= {"alpha", "first_frame", *layout.references, *layout.pixels}
    computed = {f"{name}_{suffix}" for name in known for suffix in ("codes", "moments", "pixels", "alpha")}
    given = {*seen}.union(*(s.columns.keys() | s.members.keys() for s in samples))
    for name in sorted({*fields.drop} & {*computed, "alpha", "input_ids", "source_shard"} - given):
        yield f"--drop has no effect on {name}, which isn't of the input; `rewrite --drop` can remove it"
    known.update(computed, given, fields.new_names.values())
    for name in (*fields.keep, *fields.drop, *fields.new_names, *fields.arrays):
        if name not in known:
            yield f"the first samples have no field {name!r}; {name_hint(name, known, seen)}"


def require_listed_labels(look: FirstLook) -> None:
    """A sample whose label isn't listed is skipped. If none is, the `--classes` itself is wrong."""
    problems = [sample.problem for sample in look.samples if labels.NOT_LISTED in (sample.problem or "")]
    if problems and all(sample.problem for sample in look.samples):
        raise RequestError(f"--classes fits none of the first samples: {problems[0]}")


def require_no_stray_mask(look: FirstLook, *, decodes: bool) -> None:
    """`face_mask.jpg` beside `face.jpg` may be a mask, or may show one."""
    keys = {sample.key for sample in look.samples if sample.members and decodes}
    if not look.reading.image_fields and (found := look.contents.stray_mask or grouping.stray_mask(keys)):
        raise RequestError(
            f"{found[0]} looks like a mask of {found[1]}. A mask goes beside its picture as NAME.mask.png, "
            "or in a table's `mask` column. To encode it as a picture, give --image_fields=image"
        )


def require_no_mask_folder(look: FirstLook) -> None:
    """`images/` beside `masks/`, directly or with the same splits or classes inside each."""
    if look.reading.labels or look.reading.classes:
        return
    places: dict[str, Input] = {}
    for index, folders in look.contents.folders.items():
        if (input := look.inputs[index]).format == "frames":  # --join can't pair folders of frames.
            continue
        root = input.url if locations.scheme(input.url) else os.path.relpath(input.url)
        root = root if input.format == "folder" else "DIR"
        for names in (folder.split("/") for folder in folders):
            places |= {posixpath.join(root, *names[:depth]).rstrip("/"): input for depth in range(4)}
    for path, input in sorted(places.items(), key=lambda item: item[0]):
        parent, name = posixpath.split(path)
        field = _MAP_FOLDERS.get(name.lower())
        beside = [p for p in places if posixpath.dirname(p) == parent and p != parent] if field else []
        beside = [p for p in beside if posixpath.basename(p).lower() not in _MAP_FOLDERS]
        if field and 0 < len(beside) < 5:
            pictures = min(beside, key=lambda p: (not labels.is_generic(posixpath.basename(p)), p))
            unpack = "" if input.format == "folder" else " unpack the archive into DIR and"
            flags = shlex.join([f"--input={pictures}", f"--join={field}={path}", f"--mask_fields={field}"])
            raise RequestError(
                f"{name}/ looks like a mask or a map for each picture in {posixpath.basename(pictures)}/. To "
                f"pair them,{unpack} give {flags}. If it is a class of pictures, give --labels=folder"
            )


def label_warnings(look: FirstLook) -> Iterator[str]:
    """Of labels that the user may want, and doesn't get."""
    if look.reading.labels or values_of(look.samples, "label"):
        return
    if look.reading.classes:
        yield "--classes names the labels, but the first samples have none; see --labels and --join"
    elif not look.contents.classes:
        has_captions = bool(values_of(look.samples, "caption"))
        archives = [labels.of_archive(it.name) for it in look.inputs if it.format in ("webdataset", "zip")]
        if names := _folders_like_classes(look, has_captions):
            yield (
                f"the pictures lie in folders such as {', '.join(names[:3])}, but get no label. "
                "If those are their classes, give --labels=folder"
            )
        elif len(archives) > 1 and look_like_classes(archives) and not has_captions:
            yield (
                f"the pictures get no label. If archives such as {', '.join(archives[:3])} are their "
                "classes, give --labels=shard"
            )


def _folders_like_classes(look: FirstLook, has_captions: bool) -> list[str]:
    listed = look.contents.folders
    folders = {sample.folder() for sample in look.samples if not sample.problem}.union(*listed.values())
    at_top = (look.inputs[index] for index, own in listed.items() if "" in own and len(look.inputs) > 1)
    folders.update(input.name for input in at_top if input.format == "folder")  # As from --input='data/*'.
    names = sorted({name for name in map(labels.of_folder, folders) if name and not labels.is_generic(name)})
    are_digits = len(names) > 1 and all(name.isdigit() and len(name) < 3 for name in names)
    if look_like_classes(names) or are_digits:
        return [] if look.is_table and has_captions else names
    # The first samples of a stream all lie in its first class, such as `train/dog/`.
    may_be_first = not listed and len(names) == 1 and names[0].isalpha() and any("/" in it for it in folders)
    return names if may_be_first and not has_captions and not look.is_table else []
