"""A pipeline's text encoders with the user's settings applied, and the function that runs them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxenc.errors import RequestError
from jaxenc.models.text.files import ComponentFiles, ModelFiles
from jaxenc.models.text.items import CaptionTask, EncoderInput
from jaxenc.models.text.layers import PackedTokens, Tokens
from jaxenc.models.text.pipelines import Pipeline
from jaxenc.models.text.protocol import TextArchitecture, TextNetwork
from jaxenc.models.text.settings import TextSettings
from jaxenc.models.text.tokenizer import TextTokenizer, load_text_tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfiguredComponent:
    """One of a text model's encoders, and what is taken from it."""

    name: str
    """Its architecture's."""
    files: ComponentFiles
    architecture: TextArchitecture
    tokenizer: TextTokenizer
    length: int
    depth: int | None
    """The layers before the states that go into the embedding. None if it gives only a pooled output."""
    normed: bool
    masked: bool
    pooled_width: int
    """0 if no pooled output is taken."""


@dataclasses.dataclass(frozen=True)
class TextModel:
    pipeline: Pipeline
    components: list[ConfiguredComponent]
    width: int
    """Of the embedding."""
    stored_length: int
    """The most tokens that a stored embedding has."""
    padded_length: int
    """The tokens that the denoiser takes. Those that aren't stored are zeros."""

    default_dtype = "float16"

    @property
    def drops_padding(self) -> bool:
        return self.pipeline.padding != "attended"

    @property
    def is_packed(self) -> bool:
        """Whether a CPU runs it on `PackedTokens`."""
        return self.drops_padding

    @property
    def parts(self) -> list[tuple[ComponentFiles, TextArchitecture]]:
        return [(each.files, each.architecture) for each in self.components]

    @property
    def longest(self) -> int:
        """The most tokens that one of its encoders takes."""
        return max(each.length for each in self.components)

    def identity(self) -> dict[str, Any]:
        return {
            "text_length": [each.length for each in self.components] + [self.padded_length],
            "text_layer": [[each.depth, each.normed] for each in self.components],
        }

    def hashed(self, digests: list[str]) -> list[Any]:
        """The weights' digests, the tokenizers and the pipeline's rules. Datasets store their hash."""
        described = []
        for each, digest in zip(self.components, digests, strict=True):
            tokenizer = each.tokenizer
            special_ids = [*tokenizer.start_ids, tokenizer.end_id, tokenizer.pad_id]
            described.append([digest, each.masked, tokenizer.definition, special_ids])
        return [self.pipeline.name, self.width, described]

    def task(self, field: str, dtype: str, length_ratio: int) -> CaptionTask:
        return CaptionTask(
            field=field,
            cleaning=self.pipeline.cleaning,
            inputs=tuple(
                EncoderInput(each.name, each.tokenizer, each.length, each.architecture.vocab_size)
                for each in self.components
            ),
            drops_padding=self.drops_padding,
            kept_padding=self.pipeline.kept_padding,
            length_ratio=length_ratio,
            dtype=dtype,
            embedding_shape=(self.stored_length, self.width),
            pooled_width=sum(each.pooled_width for each in self.components),
        )

    def embed(
        self, networks: Sequence[TextNetwork], items: jax.Array, dtype: DTypeLike, *, packed: bool
    ) -> list[jax.Array]:
        """Items -> float32 embeddings `[n, tokens, width]`, and any pooled outputs."""
        by_architecture: dict[str, list[jax.Array]] = {}
        pooled, start = [], 0
        for component, network in zip(self.components, networks, strict=True):
            shifted = items[:, start : start + component.length]
            start += component.length
            ids = jnp.where(shifted > 0, shifted - 1, component.tokenizer.pad_id)
            visible = shifted > 0 if component.masked else jnp.ones(ids.shape, bool)
            tokens, kept = Tokens(visible, dtype), shifted != 0
            if packed:
                tokens = PackedTokens(visible, kept, dtype, component.architecture.width)
            depth = component.architecture.layers if component.depth is None else component.depth
            states, summary = network(ids, tokens, depth, normed=component.normed)
            if summary is not None and component.pooled_width:
                pooled.append(summary)
            if component.depth is not None:
                states = jnp.where(kept[..., None], states, 0) if self.drops_padding else states
                by_architecture.setdefault(component.name, []).append(states)
        joined = [jnp.concatenate(states, axis=-1) for states in by_architecture.values()]
        widened = [jnp.pad(x, ((0, 0), (0, 0), (0, self.width - x.shape[-1]))) for x in joined]
        embedding = jnp.concatenate(widened, axis=1)
        return [embedding, jnp.concatenate(pooled, axis=-1)] if pooled else [embedding]


def describe_model(found: ModelFiles, settings: TextSettings) -> TextModel:
    """Reads configs and tokenizers, but no weights."""
    pipeline, label = found.pipeline, found.root.label
    if pipeline.needs_length and not settings.text_length:
        raise RequestError(f"{label}: {pipeline.needs_length}. Give --text_length.")
    components = [_configured(pipeline, files, settings) for files in found.components]
    giving = [component for component in components if component.depth is not None]
    widths: dict[str, int] = {}
    lengths: dict[str, int] = {}
    for component in giving:
        widths[component.name] = widths.get(component.name, 0) + component.architecture.width
        if lengths.setdefault(component.name, component.length) != component.length:
            raise RequestError(f"{label}: its {component.name} tokenizers differ in model_max_length.")
    width, stored_length, zeros = widths[giving[-1].name], sum(lengths.values()), 0
    if pipeline.length and giving[-1].architecture.max_tokens:  # SD3 without T5 has zeros in its place.
        width = (found.root / "transformer").read_json("config.json").get("joint_attention_dim", 4096)
        zeros = settings.text_length or pipeline.length
    if too_wide := [name for name in widths if widths[name] > width]:
        raise RequestError(
            f"{label}: its {too_wide[0]} encoders together are wider than the embedding's {width}."
        )
    return TextModel(pipeline, components, width, stored_length, stored_length + zeros)


def _configured(pipeline: Pipeline, files: ComponentFiles, settings: TextSettings) -> ConfiguredComponent:
    component, architecture = files.component, files.architecture()
    tokenizer = load_text_tokenizer(
        files.tokenizer,
        architecture.tokenizer_kind(pipeline),
        stated_class=files.config.get("tokenizer_class"),
        textual_inversion=pipeline.textual_inversion,
    )
    vocab_size, layers = architecture.vocab_size, architecture.layers
    if max(tokenizer.size - 1, tokenizer.pad_id, tokenizer.end_id, *tokenizer.start_ids) >= vocab_size:
        raise RequestError(
            f"{files.tokenizer.label}: the tokenizer has more tokens than the model's {vocab_size:,}."
        )
    length = settings.text_length or pipeline.length
    if most := architecture.max_tokens:
        if pipeline.length or not length:
            length = int(min(tokenizer.max_length or most, most))
        elif length > most:
            raise RequestError(f"--text_length={length}: {component.architecture} has only {most} positions.")
    assert length is not None
    layer, normed = component.layer, component.normed
    # The flag moves the first kind of encoder that gives states, as diffusers' `clip_skip` does.
    moved = next(other.architecture for other in pipeline.components if other.layer is not None)
    if settings.text_layer is not None and component.architecture == moved:
        layer, normed = settings.text_layer, normed and not pipeline.is_bare
    label = files.folder.label
    depth = None if layer is None else hidden_depth(layer, layers, f"--text_layer={layer}", label)
    # Of the pipelines that attend to padding, only SD 1.x and 2.x heed this setting.
    asks_for_mask = len(pipeline.components) == 1 and bool(files.config.get("use_attention_mask"))
    return ConfiguredComponent(
        name=component.architecture,
        files=files,
        architecture=architecture,
        tokenizer=tokenizer,
        length=length,
        depth=depth,
        normed=normed,
        masked=pipeline.padding != "attended" or asks_for_mask,
        pooled_width=architecture.pooled_width if component.pooled else 0,
    )


def hidden_depth(layer: int, layers: int, request: str, label: str) -> int:
    """The layers before transformers' `hidden_states[layer]`."""
    if not -layers - 1 <= layer <= layers:
        raise RequestError(
            f"{request}: {label} has hidden states 0 to {layers}, or {-layers - 1} to -1 from the end."
        )
    return layer % (layers + 1)
