"""An export's folder belongs to one request. A hidden file says which, so that a rerun can resume it."""

from collections.abc import Collection
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.format.manifest import EXPORT_MARKER
from jaxenc.options import differences
from jaxenc.storage.store import Store

MARKER = EXPORT_MARKER
CONSTANTS = ".constants"  # Hidden, as the marker is.
_LOCAL_FACTS = ("name", "config")  # Of a model: they may be paths on the machine that encoded.
_ONLY_IF_SET = ("--row_per_view", "--caption_list", "--seed")


def claim(
    store: Store, asked: dict[str, object], manifest: dict[str, Any], only: Collection[str] | None
) -> None:
    """With `only`, the folder may hold files of those names without a marker, and no others, even hidden."""
    store.require_writable()
    is_new = store.read_json(MARKER) is None
    if is_new:
        _require_no_others(store, only)
        stated = {flag: it for flag, it in asked.items() if it is not None or flag not in _ONLY_IF_SET}
        stated |= {
            name: manifest[name] for name in ("fields", "buckets") if name in manifest
        }  # For trainers.
        # Of several exports that found the folder empty, one creates the marker.
        is_new = store.write_json(MARKER, stated | meaning(manifest), replace=False)
    if not is_new:
        _require_same(store, asked, manifest)
    if only is not None:  # Another export may have finished meanwhile, and removed its marker.
        try:
            _require_no_others(store, only)
        except RequestError:
            if is_new:
                store.remove(MARKER)
            raise


def _require_no_others(store: Store, only: Collection[str] | None) -> None:
    names = set(store.names()) - {MARKER, *(only or ())}
    if others := sorted(name for name in names if only is not None or not name.startswith(".")):
        raise RequestError(
            f"{store.url} already holds other files ({others[0]}); choose an empty or new --output"
        )


def _require_same(store: Store, asked: dict[str, object], manifest: dict[str, Any]) -> None:
    if not isinstance(earlier := store.read_json(MARKER), dict):
        raise RequestError(f"{store.url} holds another export; choose a new --output")
    then, now = ({flag.removeprefix("--"): values.get(flag) for flag in asked} for values in (earlier, asked))
    if changed := differences(then, now):
        is_other = earlier.get("dataset") != asked["dataset"]
        cause = "of another dataset" if is_other else f"in which {changed[0]}"
        raise RequestError(
            f"{store.url} holds an export {cause}; choose a new --output, or delete that folder"
        )
    if other := [name for name, value in meaning(manifest).items() if earlier.get(name) != value]:
        raise RequestError(
            f"{store.url} holds an export of another dataset: the records are the same, "
            f"but not the manifest's {other[0]}; choose a new --output"
        )


def meaning(manifest: dict[str, Any]) -> dict[str, object]:
    """Datasets with the same shards may differ in it, as in the latents' scale."""
    described: dict[str, object] = {"classes": manifest["classes"]}
    for model in ("model", "text_model"):
        if manifest.get(model):
            described[model] = {k: v for k, v in manifest[model].items() if k not in _LOCAL_FACTS}
    return described
