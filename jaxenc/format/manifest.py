"""The manifest, whose presence marks a dataset as finished, and the version of the stored format."""

import json
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.storage.store import Store

FORMAT_VERSION = 3
"""What is written. Every earlier one is read too."""
MANIFEST = "manifest.json"
PROGRESS = "jaxenc-progress"
"""The folder of the plan, the receipts and the checkpoints."""
EXPORT_MARKER = ".jaxenc-export.json"
"""Describes an export. It is hidden, so that clients which read a whole folder pass over it."""


def header(version: int) -> dict[str, Any]:
    return {"format": "jaxenc", "format_version": version}


def check_version(document: dict[str, Any], store: Store) -> None:
    version = document.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise RequestError(
            f"{store.url} is in format {version}, and this jaxenc reads up to {FORMAT_VERSION}: upgrade it"
        )


def read_manifest(store: Store) -> dict[str, Any] | None:
    """None if there is none, or if the file of that name is some other program's."""
    data = store.read(MANIFEST)
    if data is None or b'"jaxenc"' not in data[:64]:
        return None
    try:
        manifest: dict[str, Any] = json.loads(data)
    except ValueError as error:
        raise RequestError(
            f"{store.path(MANIFEST)} is damaged ({error}); delete it and rerun the job to write it anew"
        ) from None
    check_version(manifest, store)
    return manifest
