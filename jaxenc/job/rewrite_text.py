"""What `rewrite` does with text embeddings: it keeps them with their captions, or computes them anew."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.job.fingerprint import signature
from jaxenc.job.merge import Part
from jaxenc.job.request import CHECKED_APART, with_new_names
from jaxenc.models.encoder import Encoder
from jaxenc.models.text.settings import TextSettings
from jaxenc.pipeline.rewrite import Stored
from jaxenc.transforms.fields import Fields

Kept = Sequence[dict[str, str]]
"""For each input, the new name of each field that stays."""

_SETTINGS = ("text_model", "text_field", "text_length", "text_layer", "text_precision", "text_dtype")


@dataclasses.dataclass(frozen=True)
class TextChange:
    encoders: Sequence[Encoder]
    """The text model, if one is given."""
    fields: Fields
    store_dtype: str | None

    @classmethod
    def of(
        cls,
        settings: TextSettings,
        precision: str,
        store_dtype: str | None,
        fields: Fields,
        parts: Sequence[Part],
        log: Callable[[str], None],
    ) -> "TextChange":
        if not settings.text_model:
            return cls((), fields, store_dtype)
        from jaxenc.models.text.encoder import load_text_encoder

        dtype = store_dtype or parts[0].settings.get("text_dtype")
        change = cls(
            [load_text_encoder(settings, precision=precision, store_dtype=dtype)], fields, store_dtype
        )
        for part in parts:
            if (old := _embeddings(part)) and not change.is_that_of(part):
                log(f"{part.store.url} has {' and '.join(old)} of other settings, which are replaced.")
        return change

    @property
    def signature(self) -> str:
        return signature(_compared(self.encoders[0].identity)) if self.encoders else ""

    def is_that_of(self, part: Part) -> bool:
        return bool(self.encoders) and _compared(self.encoders[0].identity) == _compared(part.settings)

    def without_replaced(self, stored: Stored, names: dict[str, str]) -> dict[str, str]:
        if not self.encoders:
            return names
        names = {name: new for name, new in names.items() if name not in stored.embeddings}
        if clash := sorted(self._entry()["fields"].keys() & names.values()):
            raise RequestError(f"the records already have a field {clash[0]}; give --drop or --rename")
        return names

    def require_no_stale_embedding(
        self, parts: Sequence[Part], kept: Kept, every: Sequence[dict[str, bool]]
    ) -> None:
        """`every` has each input's fields, with whether a join gives them."""
        embedded = [] if self.encoders else _embedded(parts, kept)
        if not embedded:
            return
        first = embedded[0][0]
        model = first.manifest["text_model"]["name"]
        remedy = (
            f"Give --text_model to embed the captions as they will be (it was {model}), "
            f"or --drop={','.join(_embeddings(first))}"
        )
        for part, names, is_joined in zip(parts, kept, every, strict=True):
            if not part.manifest["written"]:
                continue
            if _compared(part.settings) != _compared(first.settings) or self._field(part) != self._field(
                first
            ):
                raise RequestError(
                    f"{first.store.url} and {part.store.url} don't share a text model. {remedy}"
                )
            field = part.manifest["text_model"]["text_field"]
            holder = field if field in is_joined else field.partition(".")[0]
            takes_its_name = any(old != holder and new == holder for old, new in names.items())
            if is_joined.get(holder) or takes_its_name:
                flag = "--rename" if takes_its_name else "--join"
                raise RequestError(f"{flag} changes {field}, so its embeddings would be stale. {remedy}")

    def _field(self, part: Part) -> str:
        """What the embedded field will be called."""
        name = part.manifest["text_model"]["text_field"]
        return str(self.fields.new_names.get(name, name))

    def _entry(self) -> dict[str, Any]:
        return with_new_names(self.encoders[0].description["text_model"], self.fields.new_names)

    def settings(self, inherited: dict[str, Any], parts: Sequence[Part], kept: Kept) -> dict[str, Any]:
        """`inherited`, with the text settings that the new records have."""
        others = {name: value for name, value in inherited.items() if name not in _SETTINGS}
        if self.encoders:
            return others | dict(self.encoders[0].identity)
        for part, _ in _embedded(parts, kept)[:1]:
            own = {name: part.settings[name] for name in _SETTINGS} | {"text_field": self._field(part)}
            return others | own | ({"text_dtype": self.store_dtype} if self.store_dtype else {})
        return others

    def described(self, parts: Sequence[Part], kept: Kept) -> dict[str, Any]:
        """The manifest's `text_model`, if any embedding remains."""
        if self.encoders:
            return {"text_model": self._entry()}
        for part, names in _embedded(parts, kept)[:1]:
            entry = part.manifest["text_model"]
            fields = {names[name]: facts for name, facts in entry["fields"].items() if name in names}
            return {"text_model": entry | {"text_field": self._field(part), "fields": fields}}
        return {}


def _compared(settings: Any) -> dict[str, Any]:
    return {name: settings.get(name) for name in _SETTINGS if name not in CHECKED_APART}


def _embeddings(part: Part) -> list[str]:
    return [name for name, spec in part.specs.items() if spec.role == "embedding"]


def _embedded(parts: Sequence[Part], kept: Kept) -> list[tuple[Part, dict[str, str]]]:
    """The inputs that keep an embedding."""
    return [
        (part, names) for part, names in zip(parts, kept, strict=True) if names.keys() & _embeddings(part)
    ]
