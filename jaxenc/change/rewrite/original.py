"""One of the datasets that are rewritten: what it holds, and which of its fields stay under what names."""

import functools
from collections.abc import Collection
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.format.specs import CHANNEL, HEIGHT, VIEW, WIDTH, specs_of
from jaxenc.job.manifest_checks import encoded_dataset
from jaxenc.sources.encoded import renames, source_entry, text_field
from jaxenc.storage import failures
from jaxenc.storage.store import Store
from jaxenc.transforms.cutter import GEOMETRY_FIELDS
from jaxenc.transforms.fields import Fields
from jaxenc.transforms.video import Timing


class Original:
    """Fields are named as this dataset has them."""

    def __init__(self, path: str) -> None:
        with failures.denial_is_a_request_error():
            manifest = encoded_dataset(store := Store(path))
        if not manifest["complete"]:
            raise RequestError(f"{store.url} is unfinished. Run its job again to finish it")
        if not manifest["written"]:
            raise RequestError(f"{store.url} holds no records")
        self.url, self.source = store.url, source_entry(store, manifest, "rewrite")
        self.bytes: int = sum(shard["bytes"] for shard in manifest["shards"])
        self.manifest = {name: it for name, it in manifest.items() if name != "shards"}
        """Each loader process gets a copy, so the long list of shards is left out."""
        self.settings: dict[str, Any] = manifest["job"]["settings"]
        self.fields: dict[str, Any] = manifest["fields"]
        self.renames, self.text_field = renames(manifest), text_field(manifest)
        self.specs = {name: spec for name, spec in specs_of(manifest).items() if spec.role != "array"}
        """Of the arrays that jaxenc made."""
        self.embeddings = [name for name, spec in self.specs.items() if spec.role == "embedding"]
        self.foreseen: set[str] = set()
        """Its fields, and those that the joins' first rows give."""
        self.kept: dict[str, str] = {}
        """The new name of each of those that stays."""
        for name, field in self.fields.items():
            if field.get("role") == "codes" and field["type"] != "tensor":
                raise RequestError(
                    f"{self.url} has stills and clips in one field, {name}, so it can't be rewritten"
                )

    def stored_name(self, name: str) -> str:
        return self.renames.get(name, name)

    def choose_fields(self, joined: Collection[str], flags: Fields) -> None:
        """A flag may use a field's new name, unless an old field has it too."""
        if clash := sorted(self.specs.keys() & joined):
            raise RequestError(f"--join would replace {clash[0]}, which came from the pictures")
        names, own = dict.fromkeys(["key", *self.fields, *joined]), self._made_by_jaxenc()
        self.foreseen = set(names)
        for name in names:
            new = flags.new_names.get(name, name)
            aliases = {name} if new in names else {name, new}
            is_listed = not flags.keep or name in own or not aliases.isdisjoint(flags.keep)
            if not is_listed or not aliases.isdisjoint(flags.drop):
                continue
            if new in self.kept.values():
                is_stored = name in self.fields
                remedy = (
                    "rename or drop that" if is_stored else f"to replace it, call the joined column `{new}`"
                )
                raise RequestError(f"--rename: {self.url} already has a field {new!r}; {remedy}")
            self.kept[name] = new

    def _made_by_jaxenc(self) -> set[str]:
        """--keep leaves these in, as it does in `encode`."""
        usual = ["key"]
        if self.settings.get("record_geometry"):
            usual += GEOMETRY_FIELDS
        if any(map(self.settings.get, ("fps", "clips", "clip_times", "input_fps"))):
            usual += Timing._fields
        if self.settings.get("byt5_length"):
            usual.append("input_ids")
        return {name for name, spec in self.specs.items() if spec.role != "mask"} | {
            *map(self.stored_name, usual)
        }

    @functools.cached_property
    def byt5(self) -> tuple[str, str, int] | None:
        """The caption's field, that of its ByT5 ids, and their length, if the ids stay."""
        ids, length = self.stored_name("input_ids"), self.settings.get("byt5_length")
        caption = "caption" if "caption" in self.fields else self.stored_name("caption")
        return (caption, ids, length) if length and ids in self.kept else None

    @functools.cached_property
    def mixed_masks(self) -> dict[str, tuple[str, ...]]:
        """Those of several dtypes, which have no one spec, and the axes that each may have."""
        axes = (*[VIEW] * len(self.manifest["model"]["view_shape"]), HEIGHT, WIDTH, CHANNEL)
        return {
            name: axes
            for name, it in self.fields.items()
            if it["type"] == "mixed" and it.get("role") == "mask"
        }

    @functools.cached_property
    def embedded_fields(self) -> set[str]:
        """Those that its embeddings are of, or would be taken to be of by their names."""
        names = {self.text_field, *(field.removesuffix("_embedding") for field in self.embeddings)}
        if self.text_field not in self.fields:  # It lies inside JSON, or was dropped.
            holder = self.text_field.partition(".")[0]
            names |= {holder, self.stored_name(holder), self.stored_name("metadata")}
        return names - {*self.embeddings} if self.embeddings else set()

    def feature_weights(self, field: str) -> list[str]:
        """Of each feature that the field may have come from."""
        features = {name[9:-1]: it for name, it in self.settings.items() if name.startswith("features[")}
        own = [it for name, it in features.items() if field.endswith((name, self.stored_name(name)))]
        return own or list(features.values())
