"""CLIP's text tower. Attributes carry transformers' names, less the prefixes in `stored_names`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxenc.errors import RequestError
from jaxenc.models.loading.files import Folder
from jaxenc.models.text.layers import (
    ACTIVATIONS,
    MASKED,
    BiasedAttention,
    Embedding,
    Linear,
    SplitLayer,
    Stack,
    Tokens,
    parameter,
    with_matrices_as,
)
from jaxenc.models.text.pipelines import Component, Pipeline
from jaxenc.models.text.protocol import TextArchitecture
from jaxenc.models.text.tokenizer import Json, Rules, TokenizerKind, added_token, read_bpe

_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_START, _END = "<|startoftext|>", "<|endoftext|>"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClipArchitecture(TextArchitecture):
    model_types = ("clip", "clip_text_model")
    bare = Pipeline("CLIP", "", (Component("CLIP", normed=True),), None, "masked")

    positions: int
    end_id: int | None
    """The token whose state is pooled. None means a caption's highest id."""
    projection_width: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise RequestError(f"{self.heads} heads don't divide a width of {self.width}.")

    @classmethod
    def from_json(cls, config: Mapping[str, Any], component: Component) -> Self:
        """From the config of a text tower, or of a whole CLIP model."""
        config = config.get("text_config_dict") or config.get("text_config") or config
        end_id = config.get("eos_token_id", 49407)
        return cls(
            vocab_size=config.get("vocab_size", 49408),
            width=config.get("hidden_size", 512),
            heads=config.get("num_attention_heads", 8),
            hidden_width=config.get("intermediate_size", 2048),
            layers=config.get("num_hidden_layers", 12),
            activation=config.get("hidden_act", "quick_gelu"),
            epsilon=config.get("layer_norm_eps", 1e-5),
            positions=config.get("max_position_embeddings", 77),
            end_id=None if end_id == 2 else end_id,  # The published configs wrongly say 2.
            projection_width=config.get("projection_dim", 512) if component.pooled == "projected" else None,
        )

    def tokenizer_kind(self, pipeline: Pipeline) -> TokenizerKind:
        return TokenizerKind({"bos": _START, "eos": _END, "unk": _END, "pad": _END}, _tokenizer_rules)

    def network(self) -> "ClipNetwork":
        return ClipNetwork(self)

    @property
    def max_tokens(self) -> int:
        return self.positions

    @property
    def pooled_width(self) -> int:
        return self.projection_width or self.width


def _tokenizer_rules(folder: Folder, saved: Json, config: Json) -> Rules:
    model = read_bpe(folder, saved)
    spaces = {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}
    words = {"type": "Split", "pattern": {"Regex": _WORDS}, "behavior": "Removed", "invert": True}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    steps = {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, spaces, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, as_bytes]},
        "model": {
            **model,
            "unk_token": added_token(config["unk_token"])["content"],
            "continuing_subword_prefix": "",
            "end_of_word_suffix": "</w>",
        },
    }
    return Rules(steps, dict(model["vocab"]), [])


class LayerNorm(nnx.Module):
    def __init__(self, config: ClipArchitecture) -> None:
        self.weight = parameter(config.width)
        self.bias = parameter(config.width)
        self.epsilon = config.epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x - x.mean(axis=0, keepdims=True)
        gain = jax.lax.rsqrt((x * x).mean(axis=0, keepdims=True) + self.epsilon)
        return x * gain * self.weight[:, None] + self.bias[:, None]


class Embeddings(nnx.Module):
    def __init__(self, config: ClipArchitecture) -> None:
        self.token_embedding = Embedding(config.vocab_size, config.width)
        self.position_embedding = Embedding(config.positions, config.width)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.token_embedding(ids) + self.position_embedding(jnp.arange(ids.shape[1]))[None]


class Attention(nnx.Module):
    def __init__(self, config: ClipArchitecture) -> None:
        self.q_proj = Linear(config.width, config.width, bias=True)
        self.k_proj = Linear(config.width, config.width, bias=True)
        self.v_proj = Linear(config.width, config.width, bias=True)
        self.out_proj = Linear(config.width, config.width, bias=True)


class MLP(nnx.Module):
    def __init__(self, config: ClipArchitecture) -> None:
        self.fc1 = Linear(config.width, config.hidden_width, bias=True)
        self.fc2 = Linear(config.hidden_width, config.width, bias=True)
        self.activation = config.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(ACTIVATIONS[self.activation](self.fc1(x)))


class Layer(nnx.Module):
    def __init__(self, config: ClipArchitecture) -> None:
        self.layer_norm1 = LayerNorm(config)
        self.self_attn = Attention(config)
        self.layer_norm2 = LayerNorm(config)
        self.mlp = MLP(config)
        self.heads = config.heads

    def __call__(self, x: jax.Array, tokens: Tokens, bias: jax.Array) -> jax.Array:
        attention, scale = self.self_attn, (x.shape[-2] // self.heads) ** -0.5

        def project(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            normed = self.layer_norm1(x)
            return attention.q_proj(normed) * scale, attention.k_proj(normed), attention.v_proj(normed)

        def finish(x: jax.Array, mixed: jax.Array) -> jax.Array:
            x = x + attention.out_proj(mixed)
            return x + self.mlp(self.layer_norm2(x))

        return tokens.apply(SplitLayer(project, BiasedAttention(self.heads, bias, tokens.dtype), finish), x)


class ClipNetwork(nnx.Module):
    unused_weights: ClassVar[tuple[str, ...]] = (
        "vision_model.",
        "visual_projection.",
        "logit_scale",
        "text_projection.",
        "embeddings.position_ids",
        "text_model.embeddings.position_ids",
    )
    float32_weights: ClassVar[tuple[str, ...]] = ("position_embedding",)

    def __init__(self, config: ClipArchitecture) -> None:
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = Stack(Layer(config), config.layers)
        self.final_layer_norm = LayerNorm(config)
        width = config.projection_width
        self.text_projection = None if width is None else Linear(config.width, width, bias=False)

    def stored_names(self, name: str) -> list[str]:
        if name == "text_projection.weight":
            return [name]
        name = f"encoder.{name}" if name.startswith("layers.") else name
        return [f"text_model.{name}", name]

    def __call__(
        self, ids: jax.Array, tokens: Tokens, depth: int, *, normed: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The pooled output is the last layer's normed state at the end token, projected if it can be."""
        causal = jnp.where(jnp.tri(ids.shape[1], dtype=bool).T, 0.0, MASKED)[None]
        states = self.layers(tokens.flatten(self.embeddings(ids)), 0, depth, tokens, causal)
        last = tokens.unflatten(self.layers(states, depth, self.config.layers, tokens, causal))
        end = (ids if self.config.end_id is None else ids == self.config.end_id).argmax(axis=1)
        pooled = self.final_layer_norm(last[jnp.arange(len(ids)), end].T)
        if self.text_projection is not None:
            pooled = with_matrices_as(self.text_projection, jnp.float32)(pooled)
        return tokens.unflatten(tokens.map(self.final_layer_norm, states) if normed else states), pooled.T
