"""Ways in which a dataset may differ from what a trainer reads, that several formats check for.

A format's `check` raises where its trainer would train on wrong data, or where the format can't hold the
dataset. Where the files are right, but suit the published trainer only once that is changed, it says so.
"""

from collections.abc import Iterator

from jaxenc.errors import RequestError
from jaxenc.export.export import Export
from jaxenc.format.specs import TIME
from jaxenc.wording import counted

PIXEL_RANGES = {"unit": "0..1", "signed": "-1..1"}
_USUAL_CODEBOOK = 16384


def pixel_range(export: Export, trainer: str, wanted: str) -> Iterator[str]:
    if export.model["kind"] != "pixels" and export.model["pixel_range"] != wanted:
        yield (
            f"The dataset was encoded from pixels in {PIXEL_RANGES[export.model['pixel_range']]}, and "
            f"{trainer} uses {PIXEL_RANGES[wanted]}. For that trainer, encode with --pixel_range={wanted}"
        )


def large_codebook(export: Export, trainer: str, special: str) -> Iterator[str]:
    """`special` is what the trainer numbers just after its published codebook."""
    if (size := export.model.get("codebook_size") or 0) > _USUAL_CODEBOOK:
        yield (
            f"The codebook has {size:,} entries, so {_USUAL_CODEBOOK} is a code, which {trainer} would take "
            f"for its {special}. Set its codebook's size to {size}, and that id to {size} too"
        )


def label_type(export: Export, effect: str) -> Iterator[str]:
    """Of a `label` that is no class number."""
    kind = export.fields.get("label", {"type": "int"})["type"]
    if kind == "text":
        yield f"The labels are words, so {effect}. Encode with --classes=FILE to number them"
    elif kind != "int" and "label" not in export.arrays:
        yield f"The labels are of type {kind}, not class numbers, so {effect}"


def require_all_labels(export: Export, effect: str, remedy: str) -> None:
    if export.label and (absent := export.absent(export.label)):
        raise RequestError(
            f"the label is missing from {counted(absent, 'row')}, so {effect}. Leave those out with "
            f"rewrite --where='label != null', or {remedy}"
        )


def label_faults(export: Export) -> Iterator[tuple[str, str]]:
    """For a trainer that needs class numbers: why there are none, and the `encode` flag that gives them."""
    if export.fields.get("label", {}).get("type") == "text":
        yield "the labels are words", "--classes=FILE"
    elif not export.label:
        yield "the dataset has no class numbers in a field `label`", "--labels=folder or --join=FILE"


def count_classes(export: Export, trainer: str) -> int:
    """Reads every record, and refuses a label that is no class, as a test split's -1 is."""
    require_all_labels(export, f"{trainer} has no class for them", "label them with rewrite --join=FILE")
    largest = len(export.manifest["classes"]) - 1
    for record in export.dataset:
        if record["label"] < 0:
            raise RequestError(
                f"the label of {record['key']!r} is {record['label']}, and {trainer}'s classes start at 0. "
                "Leave such records out with rewrite --where='label >= 0'"
            )
        largest = max(largest, record["label"])
    return largest + 1


def only_picture(export: Export, format: str) -> str:
    """The field for a trainer that takes one picture from each row."""
    usual = (name for name in ("video_moments", "image_moments") if name in export.pictures)
    name = export.main_codes or next(usual, None)
    if name is None:
        raise RequestError(
            f"--format={format} holds one picture a record, and the dataset has "
            f"{', '.join(export.pictures) or 'none'}; encode with one name in --image_fields, "
            "or choose --format=hub"
        )
    if absent := export.absent(name):
        raise RequestError(
            f"--format={format} needs {name} in every row, and it is absent from {absent:,}; "
            "encode stills and clips as separate datasets, or choose --format=hub"
        )
    return name


def only_still(export: Export, format: str) -> str:
    name = only_picture(export, format)
    if TIME in export.pictures[name].axes:
        raise RequestError(
            f"--format={format} holds stills, and {name} holds clips, whose frames its trainer would take "
            "for one picture. Choose --format=hub"
        )
    return name


def left_out(names: list[str], format: str) -> Iterator[str]:
    if names:
        yield f"--format={format} has no place for these fields, which are left out: {', '.join(names)}"
