"""WebDataset tars, as discrete-interpolants reads them: `indices.npy`, `cls_id.cls`, `segmasks.npy`."""

import io
import tarfile
from typing import Any

import numpy as np

from jaxenc.dataset.exports.part import Part, json_text, npy_bytes


def write(part: Part, path: str) -> None:
    names = part.names({part.main_codes: "indices", part.segmentation: "segmasks", part.label: "cls_id"})
    kinds = {name: field["type"] for name, field in part.fields.items()}
    with tarfile.open(path, "w") as archive:
        for number, record in zip(part.numbers, part.records, strict=True):
            for name, value in record.items():
                if isinstance(value, np.ndarray):
                    value = part.widened(name, value, np.int32)
                if value is not None:
                    extension, data = _member(value, kinds[name])
                    header = tarfile.TarInfo(f"{number:09d}.{names[name]}.{extension}")
                    header.size = len(data)
                    archive.addfile(header, io.BytesIO(data))
            archive.members.clear()  # type: ignore[attr-defined]  # It would remember every header.


def _member(value: Any, kind: str) -> tuple[str, bytes]:
    """Each extension is one that the webdataset library decodes to the same value."""
    if isinstance(value, np.ndarray):
        return "npy", npy_bytes(value)
    if isinstance(value, bytes):
        return "bytes", value
    if kind in ("text", "int"):
        return "txt" if kind == "text" else "cls", str(value).encode()
    return "json", json_text(value).encode()
