"""Text as editors and spreadsheets save it."""

import codecs
import json
import re
from typing import Any

MAX_JSON_DEPTH = 200

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Any bytes decode as Windows-1252. These are what other legacy encodings look like when they do:
# long runs of accents and symbols, or a rare sign inside a word.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[a-z][\x82-\x84\x86-\x8c\x8e\x98\x9f\xa4]|[\x83\x88][@-~]"
    rb"|[a-z][\xb3\xb9\xbf\xd5][a-z]"
)


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark, or the zero bytes of UTF-16, give away."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[:400:2].count(0), head[1:400:2].count(0)
    if max(even, odd) * 4 > min(len(head), 400):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def decode(data: bytes, encoding: str | None = None) -> str:
    """Reads UTF-8, UTF-16 and UTF-32; then `encoding`, or else Windows-1252 where that is plausible.

    Raises ValueError rather than return garbled text.
    """
    if b"\0" in data or data[:1] >= b"\xef":
        if marked := marked_encoding(data):
            return data.decode(marked)
    try:
        return data.decode()
    except UnicodeDecodeError:
        if encoding is None and _NOT_WESTERN.search(data):
            raise ValueError(
                "the text is neither Unicode nor Windows-1252; save it as UTF-8, or give --text_encoding"
            ) from None
        return data.decode(encoding or "cp1252")


def parse_json(text: str) -> Any:
    """Raises ValueError for bad JSON, and for nesting that a later reader might not survive."""
    require_shallow(text)
    return json.loads(text)


def require_shallow(text: str) -> None:
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        depth = 0
        for token in re.finditer(r'"(?:[^"\\]|\\.)*+"?|([\[{])|([\]}])', text):
            depth += bool(token[1]) - bool(token[2])
            if depth > MAX_JSON_DEPTH:
                raise ValueError(f"JSON nested more than {MAX_JSON_DEPTH} deep")


def from_file_name(name: str) -> str:
    """A name from the operating system as proper text, though its bytes weren't UTF-8."""
    try:
        name.encode()
    except UnicodeEncodeError:
        raw = name.encode(errors="surrogateescape")
        try:
            return raw.decode()  # In an ASCII locale, UTF-8 arrives escaped too.
        except UnicodeDecodeError:
            return raw.decode("cp1252", errors="backslashreplace")
    return name
