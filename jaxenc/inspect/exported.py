"""Our own exports for EDM2 and REPA, as `decode`'s input. Their marker says what a bare array doesn't."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxenc.dataset.fields import caption_field
from jaxenc.errors import RequestError
from jaxenc.export.folder import MARKER
from jaxenc.export.repa import LATENTS
from jaxenc.models.tokenizer import Tokenizer
from jaxenc.storage import locations
from jaxenc.storage.store import Store


class Exported(NamedTuple):
    store: Store
    model: dict[str, Any]
    """As a manifest has it, less its name."""
    total: int
    caption_field: str | None

    def rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each array's address, and its row's other fields."""
        for part in sorted(name for name in self.store.names() if re.fullmatch(r"part-\d+\.jsonl", name)):
            for row in map(json.loads, (self.store.read(part) or b"").splitlines()):
                yield self.store.path(row["file"]), row["fields"]

    def require_same(self, tokenizer: Tokenizer) -> None:
        if tokenizer.weights_hash != self.model["weights_hash"]:
            raise RequestError(f"{self.store.url} was encoded with other weights than {tokenizer.name}'s")
        if tokenizer.pixel_range != self.model["pixel_range"]:
            raise RequestError(f"{self.store.url} was encoded with --pixel_range={self.model['pixel_range']}")


def export_at(url: str) -> Exported | None:
    """The export that `url` is the folder of, or a file of latents in."""
    url = locations.normalise(url).rstrip("/")
    folder = re.sub(r"/\d{5}/img-mean-std-\d+\.npy$", "", url)
    if folder.lower().endswith(".npy") or locations.scheme(url) in ("http", "pipe"):
        return None
    for store in map(Store, dict.fromkeys((f"{folder}/", f"{folder}/".removesuffix(LATENTS)))):
        marker = store.read_json(MARKER)
        if isinstance(marker, dict) and marker.get("--format") in ("edm2", "repa"):
            pictures = (field for field in marker["fields"].values() if field.get("role") == "codes")
            return Exported(
                store,
                marker["model"],
                max(field["count"] for field in pictures),
                caption_field(marker["fields"], {}),
            )
        if isinstance(marker, dict):
            raise RequestError(
                f"{url} is an export in --format={marker.get('--format')}. Decode the dataset that it came "
                "from, or first read it back with `jaxenc encode --encoded_field`"
            )
    return None
