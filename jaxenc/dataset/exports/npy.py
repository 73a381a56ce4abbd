"""LlamaGen's folders: `imagenet256_codes/0.npy`, `[1, views, tokens]`, and `imagenet256_labels/0.npy`.

Other arrays get folders like those. The key and the remaining fields go in the JSON Lines file, which is
published last, and so marks its records as done.
"""

import os

import numpy as np

from jaxenc.dataset.exports.part import Part, json_text, npy_bytes
from jaxenc.dataset.shapes import flattened
from jaxenc.format.specs import HEIGHT, VIEW, Spec


def write(part: Part, path: str) -> None:
    main, prefix = part.main_codes, f"imagenet{_height(part)}"
    names = part.names({main: "codes", part.label: "labels"}, reserved=["record_number"])
    with open(path, "w", encoding="utf-8") as rest:
        for number, record in zip(part.numbers, part.records, strict=True):
            others: dict[str, object] = {"record_number": number}
            for name, value in record.items():
                if name == part.label and value is not None:
                    value = np.array([value], np.int64)
                elif name in part.pictures and value is not None:
                    value = _flat(part.widened(name, value, np.int64), part.pictures[name])
                if isinstance(value, np.ndarray):
                    _put(part, f"{prefix}_{names[name]}/{number}.npy", npy_bytes(value))
                elif name != part.label and part.fields[name]["type"] != "tensor":
                    others[names[name]] = value
            rest.write(json_text(others) + "\n")


def _height(part: Part) -> int:
    """In pixels."""
    model = part.manifest["model"]
    rows = [spec.shape[spec.axes.index(HEIGHT)] for spec in part.pictures.values()] or model["frame_shape"]
    return int(rows[0] * model["stride"])


def _flat(codes: np.ndarray, spec: Spec) -> np.ndarray:
    """`[1, views, tokens]`. A clip keeps its frames before the tokens, and moments their channels after."""
    return flattened(codes[None] if VIEW in spec.axes else codes[None, None], spec)


def _put(part: Part, name: str, data: bytes) -> None:
    """Syncing each of a million small files would take hours; a rerun writes an unmarked one again."""
    if not part.store.is_local:
        part.store.write(name, data)
        return
    os.makedirs(os.path.dirname(part.store.path(name)), exist_ok=True)
    with open(part.store.path(name), "wb") as file:
        file.write(data)
