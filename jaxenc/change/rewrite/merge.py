"""Whether the inputs of a `rewrite` can be one dataset, and what its manifest then says."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxenc.change.rewrite.original import Original
from jaxenc.errors import RequestError
from jaxenc.format.floats import is_float
from jaxenc.format.specs import PICTURE_ROLES
from jaxenc.job.fingerprint import cutting_settings
from jaxenc.progress import Log
from jaxenc.transforms.geometry import parse_resolution

_MAY_DIFFER = ("name", "config", "precision", "frame_shape")


def open_originals(paths: Sequence[str]) -> list[Original]:
    originals = list(map(Original, paths))
    places = [os.path.realpath(original.url) for original in originals]
    for number, original in enumerate(originals):
        if places[number] in places[:number]:
            raise RequestError(f"--input names {original.url} twice")
    return originals


def merged_model(originals: Sequence[Original]) -> dict[str, Any]:
    """The manifest's `model`. Raises RequestError unless one tokenizer made them all."""
    first, model = originals[0], originals[0].manifest["model"]
    for other in originals[1:]:
        theirs, pair = other.manifest["model"], f"{first.url} and {other.url}"
        differing = [name for name in {**model, **theirs} if model.get(name) != theirs.get(name)]
        if "weights_hash" in differing:
            raise RequestError(
                f"{pair} can't be merged: other models made them ({model['name']}, {theirs['name']})"
            )
        for name in differing:
            if name not in _MAY_DIFFER:
                what = "--views" if name == "view_shape" else name
                values = f"{str(model.get(name))[:60]} and {str(theirs.get(name))[:60]}"
                raise RequestError(f"{pair} can't be merged: they differ in {what} ({values})")
    shapes = zip(*(original.manifest["model"]["frame_shape"] for original in originals), strict=True)
    return dict(model, frame_shape=[sides[0] if len(set(sides)) == 1 else None for sides in shapes])


def merged_sources(originals: Sequence[Original], log: Log) -> list[dict[str, Any]]:
    """The manifest's `sources`, with each input's values of the settings in which the inputs differ."""
    each = [cutting_settings(it.settings) | {"precision": it.settings["precision"]} for it in originals]
    names = sorted({name for one in each for name in one if any(one[name] != it.get(name) for it in each)})
    if names:
        log(f"The inputs differ in {', '.join(names)}. The manifest's `sources` give each one's.")
    own = [{"settings": {name: one.get(name) for name in names}} if names else {} for one in each]
    return [original.source | settings for original, settings in zip(originals, own, strict=True)]


def merged_buckets(originals: Sequence[Original], log: Log) -> list[tuple[int, int]]:
    sizes: list[tuple[int, int]] = []
    for original in originals:
        listed = [(it["size"][0], it["size"][1]) for it in original.manifest.get("buckets", ())]
        sizes += listed or [parse_resolution(original.settings["resolution"])]
    sizes = list(dict.fromkeys(sizes))
    if any("buckets" in original.manifest for original in originals):
        return sizes
    if len(sizes) > 1:
        log(f"Each of the inputs' sizes becomes a bucket: {', '.join(f'{h}x{w}' for h, w in sizes)}.")
    return sizes if len(sizes) > 1 else []


def merged_classes(originals: Sequence[Original], log: Log) -> list[str]:
    """The first's keep their numbers."""
    classes: list[str] = []
    for original in originals:
        own = original.manifest["classes"]
        if own[: len(classes)] == classes[: len(own)]:
            classes += own[len(classes) :]
            continue
        known = set(classes)
        if len(known) < len(classes) or len(set(own)) < len(own):
            raise RequestError(
                f"{original.url} has other classes than the inputs before it, and some names repeat"
            )
        classes += [name for name in own if name not in known]
        log(f"The labels of {original.url} are renumbered, so that each class has one number.")
    return classes


def require_alike_labels(originals: Sequence[Original], classes: list[str]) -> None:
    """Only one field is renumbered, so it must be plain which, and the same in all."""
    labelled: dict[tuple[str, str], str] = {}
    for original in originals if classes else ():
        label, own, url = original.stored_name("label"), original.manifest["classes"], original.url
        if label not in original.kept or label not in original.fields:
            continue
        if not own and len(originals) > 1:
            raise RequestError(
                f"{url} has labels without class names, which can't be matched with the others'. "
                f"Give --drop={label}"
            )
        if own != classes[: len(own)] and label != "label" and "label" in original.kept:
            raise RequestError(f"either {label} or label may be the class in {url}; --drop one of them")
        labelled[original.kept[label], original.fields[label]["type"]] = url
    if len(labelled) > 1:
        found = ", and ".join(f"{name} ({kind}) in {url}" for (name, kind), url in labelled.items())
        raise RequestError(f"the inputs don't merge: the class is {found}")


def require_alike_fields(originals: Sequence[Original], *, casts: bool, log: Log) -> None:
    """`casts` means --store_dtype."""
    seen: dict[str, tuple[Original, Any]] = {}
    for original in originals:
        names = original.kept
        specs = {name: spec for name, spec in original.specs.items() if name in names}
        if not any(spec.role in PICTURE_ROLES for spec in specs.values()):
            raise RequestError(f"--drop would leave the records of {original.url} without their codes")
        for name, spec in specs.items():
            dtype = "float" if casts and is_float(spec.dtype) else spec.dtype
            weights = original.feature_weights(name) if spec.role == "feature" else None
            kind = (spec.role, spec.axes, spec.is_reference, weights, dtype)
            first, theirs = seen.setdefault(names[name], (original, kind))
            pair = f"{first.url} and {original.url}"
            if theirs[:-1] != kind[:-1]:
                raise RequestError(
                    f"{names[name]} means something else in {pair}; give --drop, or rename one first"
                )
            if theirs != kind:
                raise RequestError(f"{names[name]} is {theirs[-1]} and {dtype} in {pair}; give --store_dtype")
            if spec.role == "feature" and first.settings.get("version") != original.settings.get("version"):
                raise RequestError(
                    f"{pair} differ in `version`, so other code may have made their {names[name]}; "
                    f"give --drop={name}, or encode both with one version"
                )
        if lacking := sorted({new for it in originals for new in it.kept.values()} - {*names.values()}):
            log(f"The records of {original.url} lack {', '.join(lacking)}, which others have.")
    for name in sorted({name for original in originals for name in original.kept}):
        types = {original.fields[name]["type"] for original in originals if name in original.fields}
        if len(types) > 1 and types != {"int", "float"}:
            log(f"{name} is {' or '.join(sorted(types))}, by input, so TFDS won't see it.")


def merged_naming(originals: Sequence[Original], new_names: Mapping[str, str]) -> dict[str, Any]:
    """The settings by which a later `rewrite` finds the label, the caption and its ByT5 ids."""
    composed: dict[str, str] = {}
    for first in (original.renames for original in reversed(originals)):
        later = {old: new for old, new in new_names.items() if old not in (*first, *first.values())}
        composed |= {old: new_names.get(new, new) for old, new in first.items()} | later
    ids = {(it.kept[it.byt5[1]], it.byt5[2]) for it in originals if it.byt5}
    if len(ids) > 1:
        raise RequestError(f"the inputs' ByT5 ids differ in name or length; give --drop={min(ids)[0]}")
    renamed = [f"{old}={new}" for old, new in composed.items()]
    return {"rename": renamed, "byt5_length": min(ids)[1] if ids else None}
