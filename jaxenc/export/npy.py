"""LlamaGen's folders: `imagenet256_codes/0.npy`, `[1, views, tokens]`, and `imagenet256_labels/0.npy`.

Other arrays get folders like those. The key and the remaining fields go in the JSON Lines file, which is
published last, and so marks its records as done.
"""

from collections.abc import Iterator

import numpy as np

from jaxenc.dataset.fields import flattened
from jaxenc.export import checks
from jaxenc.export.export import Export, json_text, npy_bytes
from jaxenc.export.rows import Rows
from jaxenc.format.specs import HEIGHT, VIEW, Spec

_IMAGENET_RECORDS, _CODEBOOK = 1_281_167, 16384


def check(export: Export) -> Iterator[str]:
    if export.views > 1 and "flip" not in export.store.url:
        yield (
            f"warning: LlamaGen picks one of a record's {export.views} views only if its --code_path "
            "contains 'flip', and otherwise takes them all for one picture. Put that word in the folder's "
            "name, or export with --row_per_view"
        )
    if export.count != _IMAGENET_RECORDS:
        yield (
            f"LlamaGen's dataset/imagenet.py expects exactly {_IMAGENET_RECORDS:,} files; "
            f"change that number to {export.count}"
        )
    if (size := export.model.get("codebook_size")) not in (None, _CODEBOOK):
        yield f"LlamaGen expects {_CODEBOOK:,} codes; give it --vocab-size={size}"
    yield from checks.pixel_range(export, "LlamaGen", "signed")
    no_labels = f"there is no imagenet{_height(export)}_labels folder, which LlamaGen needs"
    if "label" not in export.fields:
        yield f"The dataset has no labels, so {no_labels}"
    yield from checks.label_type(export, no_labels)
    if export.label and (absent := export.absent(export.label)):
        yield f"{absent:,} of the rows have no label, and LlamaGen will stop at their missing files"


def write(export: Export, rows: Rows, path: str) -> None:
    main, prefix = export.main_codes, f"imagenet{_height(export)}"
    names = export.names({main: "codes", export.label: "labels"}, reserved=["record_number"])
    with open(path, "w", encoding="utf-8") as rest:
        for number, record in rows:
            others: dict[str, object] = {"record_number": number}
            for name, value in record.items():
                if name == export.label and value is not None:
                    value = np.array([value], np.int64)
                elif name in export.pictures and value is not None:
                    value = _flat(export.widened(name, value, np.int64), export.pictures[name])
                if isinstance(value, np.ndarray):
                    export.put(f"{prefix}_{names[name]}/{number}.npy", npy_bytes(value))
                elif name != export.label and export.fields[name]["type"] != "tensor":
                    others[names[name]] = value
            rest.write(json_text(others) + "\n")


def _height(export: Export) -> int:
    """In pixels."""
    model = export.manifest["model"]
    rows = [spec.shape[spec.axes.index(HEIGHT)] for spec in export.pictures.values()] or model["frame_shape"]
    return int(rows[0] * model["stride"])


def _flat(codes: np.ndarray, spec: Spec) -> np.ndarray:
    """`[1, views, tokens]`. A clip keeps its frames before the tokens, and moments their channels after."""
    return flattened(codes[None] if VIEW in spec.axes else codes[None, None], spec)
