"""LlamaGen's folders: `imagenet256_codes/0.npy`, `[1, views, tokens]`, and `imagenet256_labels/0.npy`.

Other arrays get folders like those. The key and the remaining fields go in the JSON Lines file, which is
published last, and so marks its records as done.
"""

import os

import numpy as np

from jaxenc import records
from jaxenc.dataset.exports.part import Part, npy_bytes


def write(part: Part, path: str) -> None:
    model, main = part.manifest["model"], part.main_codes
    prefix = f"imagenet{model['frame_shape'][0] * model['stride']}"
    names = part.names({main: "codes", "label": "labels"})
    roles = {name: field.get("role") for name, field in part.fields.items()}
    views = int(np.prod(model["view_shape"]))
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as rest:
        for number, record in zip(part.numbers, part.records, strict=True):
            if isinstance(record.get("label"), int):
                record["label"] = np.array([record["label"]], np.int64)
            arrays = {name: value for name, value in record.items() if isinstance(value, np.ndarray)}
            for name, array in arrays.items():
                if roles[name] == "codes":
                    array = part.widened(name, array, np.int64).reshape(
                        1, views, -1, *model["frame_shape"][2:]
                    )
                _put(part, f"{prefix}_{names[name]}/{number}.npy", npy_bytes(array))
            others = {name: value for name, value in record.items() if name not in arrays}
            rest.write(records.to_json(others | {"record_number": number}).text + "\n")


def _put(part: Part, name: str, data: bytes) -> None:
    """Syncing each of a million small files would take hours; a rerun writes an unmarked one again."""
    if not part.store.is_local:
        part.store.write(name, data)
        return
    os.makedirs(os.path.dirname(part.store.path(name)), exist_ok=True)
    with open(part.store.path(name), "wb") as file:
        file.write(data)
