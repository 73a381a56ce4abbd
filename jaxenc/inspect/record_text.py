"""A record's values as text for people to read, in a terminal, on a sheet or in a report."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc.dataset.fields import job_settings, label_field
from jaxenc.format.lists import is_array_list
from jaxenc.format.records import to_json
from jaxenc.storage.redaction import bare_address, without_secrets
from jaxenc.wording import byte_size, counted

_LISTED_VALUES = 20
_TEXT_BYTES = 1 << 16
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: str, *, keep: str = "") -> str:
    """Line ends and a terminal's control codes become escapes, but for those in `keep`."""
    return UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def without_credentials(text: str) -> str:
    """Less the logins and queries of the URLs in it. All other text stays as it is."""
    return re.sub(r"://\S+", lambda url: bare_address(url[0]), without_secrets(text))


def shareable(value: Any) -> Any:
    """A value `without_credentials`, inside JSON too."""
    value = readable(value)
    if isinstance(value, str):
        return without_credentials(value.replace("\\/", "/") if ":\\/\\/" in value else value)
    if isinstance(value, dict):
        return {shareable(name): shareable(item) for name, item in value.items()}
    return [shareable(item) for item in value] if isinstance(value, list) else value


def readable(value: Any) -> Any:
    """Bytes that hold a short text or JSON, as `convert` stores a sample's files, become that."""
    if not isinstance(value, bytes) or len(value) > _TEXT_BYTES or b"\0" in value:
        return value
    try:
        text = value.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        return value
    try:
        return json.loads(text) if text.startswith(("{", "[")) else text
    except (ValueError, RecursionError):
        return text


def described(value: Any) -> str:
    """Text as it is, and a large array by its type, shape and range."""
    value = readable(value)
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return f"binary, {byte_size(len(value))}"
    if is_array_list(value):
        return "; ".join(map(described, value))
    if not isinstance(value, np.ndarray):
        return to_json(value).text
    kind = f"{value.dtype} {list(value.shape)}"
    if value.dtype.kind == "c":
        return kind
    if value.size <= _LISTED_VALUES:
        return f"{kind}: {' '.join(np.array2string(value, precision=4, separator=', ').split())}"
    return f"{kind}, {value_range(value)}"


def value_range(values: np.ndarray) -> str:
    ends = values.min(), values.max()
    return "from {} to {}".format(
        *(int(end) if values.dtype.kind in "biu" else f"{float(end):.4g}" for end in ends)
    )


def class_name(label: Any, classes: Sequence[str]) -> str | None:
    return classes[label] if type(label) is int and 0 <= label < len(classes) else None


def field_texts(record: Mapping[str, Any], manifest: Mapping[str, Any]) -> dict[str, str]:
    """The fields that the record has, `described`. A label is followed by its class's name."""
    texts = {name: text for name, value in record.items() if value is not None and (text := described(value))}
    label = label_field(record, job_settings(manifest))
    if label and (name := class_name(record[label], manifest["classes"])):
        texts[label] += f" ({name})"
    return texts


def field_type(field: Mapping[str, Any]) -> str:
    """Of a field in a manifest: `text`, or `float16 [up to 77, 768]`."""
    if field["type"] != "tensor":
        return str(field["type"])
    sides = zip(field["shape"], field["largest"], strict=True)
    shape = ", ".join(f"up to {most}" if side is None else str(side) for side, most in sides)
    each = f", for each of up to {counted(most, 'caption')}" if (most := field.get("longest_list")) else ""
    return f"{field['dtype']} [{shape}]{each}"


def note_lines(report: dict[str, Any]) -> list[str]:
    """What a manifest, a status or a summary notes about its records."""
    lines = [
        f"{counted(note['count'], 'record')}, such as {note['first_key']}: {note['message'].rstrip('.')}."
        for note in report.get("notes", {}).values()
    ]
    if ignored := report.get("ignored"):
        kinds = ", ".join(f"{count:,} {extension}" for extension, count in ignored.items())
        lines.append(f"Ignored {counted(sum(ignored.values()), 'file')} outside any sample: {kinds}.")
    return lines
