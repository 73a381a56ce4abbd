"""What a text encoder's file provides: an architecture, and the network that it builds."""

import abc
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Protocol, Self

import jax

from jaxenc.errors import RequestError
from jaxenc.models.text.layers import ACTIVATIONS, Tokens
from jaxenc.models.text.pipelines import Component, Pipeline
from jaxenc.models.text.tokenizer import TokenizerKind


class StoredNetwork(Protocol):
    """An `nnx.Module`. Its weights' names go into the model's hash, so they must never change."""

    float32_weights: ClassVar[tuple[str, ...]]
    """Parts of the names of matrices that are small and are added, not multiplied. They stay float32."""

    @property
    def unused_weights(self) -> tuple[str, ...]:
        """The beginnings of names that a checkpoint may hold besides ours."""

    def stored_names(self, name: str) -> list[str]:
        """The names that a weight may have in a checkpoint, the usual one first."""


class TextNetwork(StoredNetwork, Protocol):
    """What `TextModel` runs."""

    def __call__(
        self, ids: jax.Array, tokens: Tokens, depth: int, *, normed: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """`ids[n, length]` -> the states `[n, length, width]` after `depth` layers, and any pooled output."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextArchitecture(abc.ABC):
    """Its fields go into the model's hash. Datasets store that, so they must never change."""

    model_types: ClassVar[tuple[str, ...]]
    """The values of `model_type` in a config.json that mean it."""
    bare: ClassVar[Pipeline]
    """What it computes when it is named by itself."""

    vocab_size: int
    width: int
    heads: int
    hidden_width: int
    layers: int
    activation: str
    epsilon: float

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), field.type
            if not isinstance(value, kind) or (kind is int and value < 1):  # type: ignore[arg-type]
                raise RequestError(f"{value!r} is not a valid value for the model's {field.name}.")
        if self.activation not in ACTIVATIONS:
            raise RequestError(
                f"the activation {self.activation} is not supported, only {', '.join(ACTIVATIONS)}."
            )

    @classmethod
    @abc.abstractmethod
    def from_json(cls, config: Mapping[str, Any], component: Component) -> Self:
        """From a config.json, in which transformers leaves out what has its default value."""

    @abc.abstractmethod
    def tokenizer_kind(self, pipeline: Pipeline) -> TokenizerKind: ...

    @abc.abstractmethod
    def network(self) -> StoredNetwork:
        """With shapes in place of weights."""

    def refuse_lookalike(self, names: Iterable[str]) -> None:  # noqa: B027
        """Refuses a file without a config whose weights fit, but whose `names` are another model's."""

    @property
    def max_tokens(self) -> int | None:
        """The positions that it has weights for. With None, the pipeline gives the length."""
        return None

    @property
    def pooled_width(self) -> int:
        return 0

    @property
    def layer_weights(self) -> int:
        """About how many one layer has."""
        return self.width * (4 * self.width + 3 * self.hidden_width)

    def activation_bytes(self, length: int) -> int:
        """An upper estimate, for one caption."""
        return 4 * length * (8 * self.width + 3 * self.hidden_width + 2 * self.heads * length)
