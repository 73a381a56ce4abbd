"""WebDataset tars, as discrete-interpolants reads them: `indices.npy`, `cls_id.cls`, `segmasks.npy`."""

import io
import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.export import checks
from jaxenc.export.export import Export, json_text, npy_bytes
from jaxenc.export.rows import Rows

_FEATURE = "caption_feat"


def check(export: Export) -> Iterator[str]:
    yield from checks.large_codebook(export, "discrete-interpolants", "mask id")
    yield from checks.label_type(export, "there is no cls_id.cls")
    if export.label and (absent := export.absent(export.label)):
        yield f"{absent:,} of the rows have no label, and so no cls_id.cls"
    has_text = export.fields.get(export.text, {}).get("type") == "text"
    if export.embedding:
        can_list = has_text or (export.has_caption_axis and export.text in export.fields)
    else:
        shape = export.specs[_FEATURE].shape if _FEATURE in export.specs else ()
        can_list = has_text and (len(shape) == 2 or shape[:-2] == (1,))
    if export.settings.caption_list and not can_list:
        raise RequestError(
            "--caption_list needs the captions as text, and their embeddings; encode with --text_model"
        )
    if can_list and export.has_caption_axis and not export.settings.caption_list:
        yield (
            "The captions and their embeddings keep their fields' names. For discrete-interpolants' text "
            "loader, --caption_list writes them as caption.json and caption_feat.npy"
        )
    if has_text and not export.settings.caption_list:
        remedy = (
            "--caption_list writes both"
            if can_list
            else "For those, encode with --text_model, and export with --caption_list"
        )
        yield (
            "Captions are written as caption.txt, but discrete-interpolants' text loader needs a list in "
            f"caption.json, and an embedding of each in caption_feat.npy. {remedy}"
        )


def write(export: Export, rows: Rows, path: str) -> None:
    usual = {export.main_codes: "indices", export.segmentation: "segmasks", export.label: "cls_id"}
    kinds = {name: field["type"] for name, field in export.fields.items()}
    if export.settings.caption_list:
        usual |= {export.embedding: _FEATURE, export.text: "caption"}
        kinds[export.text] = "json"
    names = export.names(usual)
    with tarfile.open(path, "w") as archive:
        for number, record in rows:
            for name, value in (
                _with_caption_list(export, record) if export.settings.caption_list else record
            ).items():
                if isinstance(value, np.ndarray):
                    value = export.widened(name, value, np.int32)
                if value is not None:
                    extension, data = _member(value, kinds[name])
                    header = tarfile.TarInfo(f"{number:09d}.{names[name]}.{extension}")
                    header.size = len(data)
                    archive.addfile(header, io.BytesIO(data))
            archive.members.clear()  # type: ignore[attr-defined]  # It would remember every header.


def _with_caption_list(export: Export, record: dict[str, Any]) -> dict[str, Any]:
    """The loader draws one of a record's captions, so the first axis of both fields is the captions."""
    name = export.embedding or _FEATURE
    captions, feature = record[export.text], record[name]
    if feature is not None:
        feature = export.padded_embedding(record) if export.embedding else feature.reshape(feature.shape[-2:])
        feature = (feature if export.has_caption_axis else feature[None]).astype(np.float32)
    return record | {export.text: captions if export.has_caption_axis else [captions], name: feature}


def _member(value: Any, kind: str) -> tuple[str, bytes]:
    """Each extension is one that the webdataset library decodes to the same value."""
    if isinstance(value, np.ndarray):
        return "npy", npy_bytes(value)
    if isinstance(value, bytes):
        return "bytes", value
    if kind in ("text", "int"):
        return "txt" if kind == "text" else "cls", str(value).encode()
    return "json", json_text(value).encode()
