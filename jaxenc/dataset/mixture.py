"""Several datasets in one stream of batches: whether they can be mixed, and whose turn each step is."""

import bisect
import math
from collections.abc import Sequence

import numpy as np

from jaxenc.dataset.collate import Collate
from jaxenc.dataset.order import Interleaving
from jaxenc.errors import RequestError
from jaxenc.format.normalization import Normalization
from jaxenc.format.specs import MOMENT_ROLES, specs_of
from jaxenc.wording import counted

_WEIGHTED_CYCLE = 1 << 30
_TEXT_FACTS = ("weights_hash", "pipeline", "layer")


class Mixture:
    """Without weights, an epoch has each dataset's batches once. With them, each repeats at its own pace."""

    def __init__(self, batches: Sequence[int], weights: Sequence[float] | None, salt: object | None) -> None:
        """`batches` are those in an epoch of each dataset."""
        self._batches, self._is_weighted = batches, weights is not None
        self._counts = list(batches)
        if weights is not None:
            self._counts = [math.ceil(weight / sum(weights) * _WEIGHTED_CYCLE) for weight in weights]
        self._steps = Interleaving(self._counts, salt)

    def at(self, step: int) -> tuple[int, int]:
        """A dataset, and the number of its batch."""
        cycle, dataset, taken = self._steps.at(step)
        return dataset, cycle * self._counts[dataset] + int(taken[dataset])

    def length(self, epochs: int) -> int:
        """The steps until some dataset would begin one epoch more."""
        if not self._is_weighted:
            return epochs * self._steps.length
        limits = [epochs * batches for batches in self._batches]

        def is_past(step: int) -> bool:
            cycle, dataset, taken = self._steps.at(step)
            taken[dataset] += 1
            given = zip(self._counts, taken.tolist(), limits, strict=True)
            return any(cycle * count + number > limit for count, number, limit in given)

        return bisect.bisect_left(range(sum(limits)), True, key=is_past)


def checked_weights(weights: Sequence[float], datasets: int) -> list[float]:
    try:
        numbers = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != datasets or not all(n >= 0 for n in numbers) or not 0 < sum(numbers) < math.inf:
        raise RequestError(
            f"weights={weights!r}: give {counted(datasets, 'number')}, one for each dataset. "
            "None may be negative, and one must be positive"
        )
    return numbers


def require_alike(collates: Sequence[Collate]) -> None:
    """Refuses datasets in whose batches equal numbers would mean different things."""
    seen: dict[str, tuple[object, str]] = {}
    for collate in collates:
        url = collate.files.store.url
        for difference, value in _meanings(collate).items():
            first_value, first_url = seen.setdefault(difference, (value, url))
            if value != first_value:
                raise RequestError(f"{first_url} and {url} can't be mixed: {difference}")


def _meanings(collate: Collate) -> dict[str, object]:
    """What must be equal, by the message for when it isn't."""
    manifest, names = collate.files.manifest, collate.fields
    roles = {spec.role for name, spec in specs_of(manifest).items() if name in names}
    meanings = {
        "their tokenizers have different weights": manifest["model"]["weights_hash"],
        "their tokenizers had different pixel ranges": manifest["model"]["pixel_range"],
    }
    if not roles.isdisjoint(MOMENT_ROLES):
        meanings["they scale latents differently; pass scale= and shift="] = _effect(collate.normalization)
    if "embedding" in roles and (text := manifest.get("text_model")):
        lengths = [field["length"] for field in text["fields"].values()]
        message = "their text models or those models' settings differ; leave the embeddings out of fields="
        meanings[message] = [*map(text.get, _TEXT_FACTS), lengths]
    if "label" in names and manifest["classes"]:
        message = "their labels name different classes; encode both with one --classes, or leave out label"
        meanings[message] = manifest["classes"]
    if "label" in names:
        message = "one's labels are numbers and the other's words; encode that with --classes"
        meanings[message] = manifest["fields"]["label"]["type"] == "text"
    return meanings


def _effect(normalization: Normalization) -> tuple[object, ...]:
    """The values that are used, the caller's included. A scale turns the statistics off."""
    scale, shift, statistics = normalization.scale, normalization.shift, normalization.statistics
    if scale is not None:
        shift, statistics = 0.0 if shift is None else shift, None
    return statistics, *(None if v is None else np.asarray(v, np.float32).tolist() for v in (scale, shift))
