"""What `rewrite` does with text embeddings: it keeps them with their captions, or computes them anew."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxenc.change.rewrite.original import Original
from jaxenc.change.rewrite.settings import RewriteSettings
from jaxenc.errors import RequestError
from jaxenc.job.fingerprint import CHECKED_APART, signature
from jaxenc.job.request import with_new_names
from jaxenc.models.encoders.protocol import Encoder
from jaxenc.models.text.settings import CAPTION_FLAGS
from jaxenc.pipeline.record import source_name
from jaxenc.progress import Log
from jaxenc.transforms.captions import ALL, ONE

TEXT_SETTINGS = ("text_model", "text_field", "text_length", "text_layer", "text_precision", "text_dtype")


class Embeddings(NamedTuple):
    """Those that the new records have."""

    settings: Mapping[str, Any]
    entries: Mapping[str, Any]
    """For the manifest."""
    encoder: Encoder | None = None
    """The text model, if they are computed anew."""
    signature: str = ""


def computed_anew(settings: RewriteSettings, originals: Sequence[Original], log: Log) -> Embeddings:
    """Also takes the old embeddings out of the fields that each original keeps."""
    from jaxenc.models.encoders.text import load_text_encoder

    then = originals[0].settings  # A type that was only the old model's default may not hold the new one's.
    dtype = settings.store_dtype or (then.get("store_dtype") and then.get("text_dtype"))
    encoder = load_text_encoder(settings.text, precision=settings.precision, store_dtype=dtype)
    entry = with_new_names(encoder.description["text_model"], settings.fields.new_names)
    for original in originals:
        if (old := original.embeddings) and _compared(encoder.identity) != _compared(original.settings):
            log(f"{original.url} has {' and '.join(old)} of other settings, which are replaced.")
        original.kept = {name: new for name, new in original.kept.items() if name not in old}
        if clash := sorted(entry["fields"].keys() & original.kept.values()):
            raise RequestError(f"the records already have a field {clash[0]}; give --drop or --rename")
    return Embeddings(
        encoder.identity, {"text_model": entry}, encoder, signature(_compared(encoder.identity))
    )


def carried_over(
    settings: RewriteSettings, originals: Sequence[Original], joined: Collection[str]
) -> Embeddings:
    """Raises RequestError if any of them would be stale."""
    first = next((it for it in originals if it.kept.keys() & it.embeddings), None)
    if first is None:
        return Embeddings({}, {})
    entry, new_names = first.manifest["text_model"], settings.fields.new_names
    field = new_names.get(first.text_field, first.text_field)
    remedy = (
        f"Give --text_model to embed the captions as they will be (it was {entry['name']}), "
        f"or --drop={','.join(first.embeddings)}"
    )
    for original in originals:
        their_field = new_names.get(original.text_field, original.text_field)
        if their_field != field or repr(_compared(original.settings)) != repr(_compared(first.settings)):
            raise RequestError(f"{first.url} and {original.url} don't share a text model. {remedy}")
        renamed = [new for old, new in original.kept.items() if old not in original.embedded_fields]
        changes = {"--join": joined, "--rename": renamed}
        given = source_name(settings.text.text_field, settings.fields)
        rewritten = [ONE, ALL] if given == ONE else [given]  # `caption` is the first of `captions`.
        changes |= {
            f"--{flag}": rewritten for flag in CAPTION_FLAGS if flag in settings.text.caption_settings
        }
        for flag, names in changes.items():
            if changed := original.embedded_fields.intersection(names):
                raise RequestError(
                    f"{flag} changes {min(changed)}, so the embeddings would be stale. {remedy}"
                )
    own = {name: first.settings[name] for name in TEXT_SETTINGS} | {"text_field": field}
    own["text_dtype"] = settings.store_dtype or own["text_dtype"]
    fields = {first.kept[name]: facts for name, facts in entry["fields"].items() if name in first.kept}
    return Embeddings(own, {"text_model": entry | {"text_field": field, "fields": fields}})


def _compared(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings.get(name) for name in TEXT_SETTINGS if name not in CHECKED_APART}
