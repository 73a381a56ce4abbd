"""A decoder language model: Llama, Mistral, Qwen2, Qwen3, and the text towers of their multimodal versions.

Attributes carry transformers' names, less the prefixes in `stored_names`. Arrays are `[channels, tokens]`.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxenc.errors import RequestError
from jaxenc.models.precision import passes_for
from jaxenc.models.text import decoder_tokenizer
from jaxenc.models.text.layers import (
    ACTIVATIONS,
    MASKED,
    Embedding,
    Linear,
    RMSNorm,
    SplitLayer,
    Stack,
    Tokens,
)
from jaxenc.models.text.pipelines import LANGUAGE_MODEL, Component, Pipeline, Prompt
from jaxenc.models.text.protocol import TextArchitecture
from jaxenc.models.text.tokenizer import TokenizerKind

_LLAMA = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
_LLAMA |= {"num_attention_heads": 32}
_QWEN2 = _LLAMA | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8},
    "qwen2": _QWEN2,
    "qwen3": _QWEN2 | {"head_dim": 128},
    "qwen3_vl": _QWEN2 | {"head_dim": 128, "rope_theta": 500_000},
    "qwen2_5_vl": {"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568}
    | {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    | {"rms_norm_eps": 1e-5, "rope_theta": 1_000_000},
}
"""What transformers takes for a setting that a config leaves out, by model type."""
_MULTIMODAL = ("qwen2_5_vl", "qwen3_vl", "mistral3")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderArchitecture(TextArchitecture):
    model_types = (*_DEFAULTS, "mistral3", "qwen2_5_vl_text", "qwen3_vl_text")
    bare = Pipeline(LANGUAGE_MODEL, "", (Component(LANGUAGE_MODEL),), 512, "masked", prompt=Prompt())

    family: str
    """The text tower's model type."""
    is_multimodal: bool
    kv_heads: int
    head_width: int
    rope_theta: float
    head_norms: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    window: int | None
    """Some layers see only this many tokens. That isn't built, so no prompt may be longer."""
    stored_layers: int
    """The checkpoint's. Only the first `layers` of them are loaded."""
    final_norm: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads or self.head_width % 2:
            raise RequestError(
                f"{self.heads} heads of width {self.head_width} can't share {self.kv_heads} rotary keys."
            )

    @classmethod
    def from_json(cls, config: Mapping[str, Any], component: Component) -> Self:
        """As transformers 4 or 5 spells it, of a whole model or of its text tower."""
        model_type, text = config["model_type"], config.get("text_config") or config
        family = text.get("model_type", "mistral") if model_type == "mistral3" else model_type
        if (family := family.removesuffix("_text")) not in _DEFAULTS:
            raise RequestError(f"its text model is {family}, which is not supported.")
        text = {**_DEFAULTS[family], **text}
        rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
        _refuse_unbuilt(text, rope)
        width, heads, layers = text["hidden_size"], text["num_attention_heads"], text["num_hidden_layers"]
        bias = bool(text.get("attention_bias")) and family.startswith(("llama", "qwen3"))
        slides = family == "mistral" or text.get("use_sliding_window")
        if kinds := text.get("layer_types"):
            slides = slides and "sliding_attention" in kinds
        elif family != "mistral":
            slides = slides and layers > (text.get("max_window_layers") or 0)
        return cls(
            family=family,
            is_multimodal=model_type in _MULTIMODAL,
            vocab_size=text["vocab_size"],
            width=width,
            heads=heads,
            kv_heads=text.get("num_key_value_heads") or heads,
            head_width=text.get("head_dim") or width // (heads or 1),
            hidden_width=text["intermediate_size"],
            layers=layers,
            stored_layers=layers,
            activation=text.get("hidden_act", "silu"),
            epsilon=text.get("rms_norm_eps", 1e-6),
            rope_theta=float(rope.get("rope_theta", text.get("rope_theta", 10_000))),
            head_norms=family.startswith("qwen3"),
            qkv_bias=bias or family.startswith("qwen2"),
            output_bias=bias,
            mlp_bias=bool(text.get("mlp_bias")) and family == "llama",
            window=text.get("sliding_window", 4096) if slides else None,
        )

    def tokenizer_kind(self, pipeline: Pipeline) -> TokenizerKind:
        return decoder_tokenizer.kind_for(self.family)

    def network(self) -> "Decoder":
        return Decoder(self)

    def refuse_lookalike(self, names: Iterable[str]) -> None:
        is_plain = not any("visual." in name or "language_model." in name for name in names)
        if self.family == "qwen3_vl" and self.is_multimodal and is_plain:
            raise RequestError(
                "it has no vision tower, so these look like Qwen3's weights, and this model is Qwen3-VL. If "
                "they are Qwen3-VL's, put the file beside its config.json as model.safetensors."
            )


def _refuse_unbuilt(config: Mapping[str, Any], rope: Mapping[str, Any]) -> None:
    layer_types = config.get("layer_types") or ()
    asked = [
        # For text alone, the three axes of M-RoPE have the same positions.
        ("rope_type", rope.get("rope_type", rope.get("type")), ("default", "mrope")),
        *(("layer_types", kind, ("full_attention", "sliding_attention")) for kind in layer_types),
        *(("rope_parameters for", kind, ()) for kind in layer_types if kind in rope),
        *(("partial_rotary_factor", each.get("partial_rotary_factor"), (1,)) for each in (config, rope)),
        *((name, config.get(name), (True,)) for name in ("is_causal", "tie_last_hidden_states")),
    ]
    for name, value, built in asked:
        if value is not None and value not in built:
            raise RequestError(f"{name} {value} is not supported.")


def rotate(x: jax.Array, start: int, theta: float) -> jax.Array:
    """Rotary positions for `[..., head_width, tokens]`, whose first token is at `start`."""
    width, length = x.shape[-2:]
    angles = np.outer(theta ** -(np.arange(0, width, 2) / width), np.arange(start, start + length))
    cos, sin = (np.expand_dims(f(angles), tuple(range(x.ndim - 2))).astype("f4") for f in (np.cos, np.sin))
    first, second = jnp.split(x, 2, axis=-2)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-2)


class Attention(nnx.Module):
    def __init__(self, config: DecoderArchitecture) -> None:
        inner, shared = config.heads * config.head_width, config.kv_heads * config.head_width
        self.q_proj = Linear(config.width, inner, bias=config.qkv_bias)
        self.k_proj = Linear(config.width, shared, bias=config.qkv_bias)
        self.v_proj = Linear(config.width, shared, bias=config.qkv_bias)
        self.o_proj = Linear(inner, config.width, bias=config.output_bias)
        self.q_norm = RMSNorm(config.head_width, config.epsilon) if config.head_norms else None
        self.k_norm = RMSNorm(config.head_width, config.epsilon) if config.head_norms else None
        self.kv_heads, self.head_width, self.theta = config.kv_heads, config.head_width, config.rope_theta

    def project(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        def by_head(norm: RMSNorm | None, y: jax.Array) -> jax.Array:
            heads = y.reshape(-1, self.head_width, y.shape[1])
            return y if norm is None else jax.vmap(norm)(heads).reshape(y.shape)

        return by_head(self.q_norm, self.q_proj(x)), by_head(self.k_norm, self.k_proj(x)), self.v_proj(x)

    def mix(
        self, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        """Causal attention within one prompt. The queries are those of its last tokens.

        A query that sees no key, as padding on the left does, gets zeros. So it does from PyTorch's SDPA.
        """
        queries, keys = q.shape[1], k.shape[1]
        q = rotate(q.reshape(self.kv_heads, -1, self.head_width, queries), keys - queries, self.theta)
        k = rotate(k.reshape(self.kv_heads, self.head_width, keys), 0, self.theta)
        q, k, v = (x.astype(dtype) for x in (q * self.head_width**-0.5, k, v.reshape(k.shape)))

        def einsum(subscripts: str, *operands: jax.Array) -> jax.Array:
            return jnp.einsum(
                subscripts, *operands, precision=passes_for(v), preferred_element_type="float32"
            )

        seen = (visible[:, None] & jnp.tri(queries, keys, keys - queries, bool).T)[None, :, None]
        scores = jnp.where(seen, einsum("hck,hgcq->hkgq", k, q), MASKED)
        weights = jnp.where(seen, jnp.exp(scores - scores.max(axis=1, keepdims=True)), 0)
        mixed = einsum("hck,hkgq->hcgq", v, weights.astype(dtype))
        mixed /= jnp.maximum(weights.sum(axis=1, keepdims=True), 1)  # The highest score's weight is 1.
        return mixed.swapaxes(1, 2).reshape(-1, queries)


class MLP(nnx.Module):
    def __init__(self, config: DecoderArchitecture) -> None:
        self.gate_proj = Linear(config.width, config.hidden_width, bias=config.mlp_bias)
        self.up_proj = Linear(config.width, config.hidden_width, bias=config.mlp_bias)
        self.down_proj = Linear(config.hidden_width, config.width, bias=config.mlp_bias)
        self.activation = config.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: DecoderArchitecture) -> None:
        self.input_layernorm = RMSNorm(config.width, config.epsilon)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.width, config.epsilon)
        self.mlp = MLP(config)

    def project(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.self_attn.project(self.input_layernorm(x))

    def finish(self, x: jax.Array, mixed: jax.Array) -> jax.Array:
        x = x + self.self_attn.o_proj(mixed)
        return x + self.mlp(self.post_attention_layernorm(x))

    def __call__(
        self, x: jax.Array, tokens: Tokens, prefix: jax.Array, prefix_visible: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`prefix` holds the states of the tokens that precede every caption, which may be none."""
        before: tuple[jax.Array, ...] = ()
        if prefix.size:
            q, k, v = self.project(prefix)
            prefix = self.finish(prefix, self.self_attn.mix(q, k, v, prefix_visible, tokens.dtype))
            before = k, v, prefix_visible

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
            if before:
                k, v, visible = (jnp.hstack(pair) for pair in zip(before, (k, v, visible), strict=True))
            return self.self_attn.mix(q, k, v, visible, tokens.dtype)

        return tokens.apply(SplitLayer(self.project, attend, self.finish), x), prefix


class Decoder(nnx.Module):
    float32_weights: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: DecoderArchitecture) -> None:
        self.config = config
        self.embed_tokens = Embedding(config.vocab_size, config.width)
        self.layers = Stack(Layer(config), config.layers)
        self.norm = RMSNorm(config.width, config.epsilon) if config.final_norm else None

    def stored_names(self, name: str) -> list[str]:
        towers = ("model.language_model.", "language_model.", "language_model.model.")
        return [prefix + name for prefix in ("model.", "", *(towers if self.config.is_multimodal else ()))]

    @property
    def unused_weights(self) -> tuple[str, ...]:
        config = self.config
        names = [
            "lm_head.",
            "norm.weight",
            *(f"layers.{n}." for n in range(config.layers, config.stored_layers)),
        ]
        names += (f"layers.{n}.self_attn.rotary_emb.inv_freq" for n in range(config.layers))
        if config.is_multimodal:
            names += ("visual.", "vision_tower.", "multi_modal_projector.")
        return tuple(stored for name in names for stored in self.stored_names(name))

    def __call__(
        self,
        ids: jax.Array,
        tokens: Tokens,
        prefix_ids: jax.Array,
        prefix_visible: jax.Array,
        depths: Sequence[int],
    ) -> tuple[jax.Array, jax.Array]:
        """The states after each of `depths` layers: `[n, length, depths, width]`, and the prefix's."""
        wanted = sorted(set(depths))

        def apply(carried: Any, place: Any) -> tuple[Any, None]:
            ((x, prefix), kept), (index, slot) = carried, place
            states = self.layers.at(index, tokens.dtype)(x, tokens, prefix, prefix_visible)
            return (states, jax.tree.map(lambda slots, y: slots.at[slot].set(y), kept, states)), None

        # Each layer's states go to the slot of the next wanted depth, so one loop serves any number of them.
        states = tokens.flatten(self.embed_tokens(ids)), self.embed_tokens(prefix_ids).T
        kept = jax.tree.map(lambda y: jnp.stack([y] * len(wanted)), states)
        indices = np.arange(wanted[-1])
        (_, kept), _ = jax.lax.scan(apply, (states, kept), (indices, np.searchsorted(wanted, indices + 1)))
        x, prefix = kept
        if self.norm is not None:
            x, prefix = x.at[-1].set(tokens.map(self.norm, x[-1])), prefix.at[-1].set(self.norm(prefix[-1]))
        order = [wanted.index(depth) for depth in depths]
        return (
            jnp.stack([tokens.unflatten(x[slot]) for slot in order], axis=2),
            jnp.stack([prefix[slot].T for slot in order], axis=1),
        )
