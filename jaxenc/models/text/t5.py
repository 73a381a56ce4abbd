"""T5's encoder: the original, v1.1, Flan, mT5, UMT5 and ByT5.

Attributes carry transformers' names, but for those in `T5Network.stored_names`.
"""

import base64
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxenc.errors import RequestError, describe
from jaxenc.models.loading.checkpoints.names import Naming
from jaxenc.models.loading.files import Folder, errors_naming
from jaxenc.models.text.layers import (
    ACTIVATIONS,
    BiasedAttention,
    Embedding,
    Linear,
    RMSNorm,
    SplitLayer,
    Stack,
    Tokens,
    parameter,
)
from jaxenc.models.text.pipelines import Component, Pipeline
from jaxenc.models.text.protocol import TextArchitecture
from jaxenc.models.text.tokenizer import Json, Rules, TokenizerKind, saved_model


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Architecture(TextArchitecture):
    model_types = ("t5", "mt5", "umt5")
    bare = Pipeline("T5", "", (Component("T5"),), 512, "masked")

    head_width: int
    gated: bool
    buckets: int
    max_distance: int
    bias_in_each_layer: bool
    """UMT5. Otherwise all layers use the position bias of the first."""

    @classmethod
    def from_json(cls, config: Mapping[str, Any], component: Component) -> Self:
        multilingual = config["model_type"] != "t5"
        feed_forward = config.get("feed_forward_proj", "gated-gelu" if multilingual else "relu")
        activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
        return cls(
            vocab_size=config.get("vocab_size", 250112 if multilingual else 32128),
            width=config.get("d_model", 512),
            heads=config.get("num_heads", 6 if multilingual else 8),
            head_width=config.get("d_kv", 64),
            hidden_width=config.get("d_ff", 1024 if multilingual else 2048),
            layers=config.get("num_layers", 8 if multilingual else 6),
            activation=config.get("dense_act_fn", activation),
            gated=config.get("is_gated_act", feed_forward.startswith("gated-")),
            epsilon=config.get("layer_norm_epsilon", 1e-6),
            buckets=config.get("relative_attention_num_buckets", 32),
            max_distance=config.get("relative_attention_max_distance", 128),
            bias_in_each_layer=config["model_type"] == "umt5",
        )

    def tokenizer_kind(self, pipeline: Pipeline) -> TokenizerKind:
        # transformers has no tokenizer class for UMT5. A pipeline names T5's.
        return TOKENIZER._replace(uses_saved_rules=pipeline.is_bare and self.bias_in_each_layer)

    def network(self) -> "T5Network":
        return T5Network(self)


def _tokenizer_rules(folder: Folder, saved: Json, config: Json) -> Rules:
    implied = [f"<extra_id_{index}>" for index in range(config.get("extra_ids", 100))]
    if saved:
        model, normalizer = saved_model(folder, saved, "Unigram"), saved.get("normalizer") or {}
        stated = normalizer.get("normalizers", [normalizer])
        charsmap = next(
            (step["precompiled_charsmap"] for step in stated if "precompiled_charsmap" in step), ""
        )
    elif "spiece.model" in folder.entries():
        local = folder.fetch("spiece.model")
        with errors_naming((folder / "spiece.model").label):
            model, charsmap, controls = _read_sentencepiece(local)
        model["vocab"] += [(text, 0.0) for text in reversed(implied)]
        implied += controls
    else:
        raise RequestError(f"{folder.label}: no tokenizer.json or spiece.model.")
    marks = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    steps = {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap} if charsmap else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marks]},
        "model": {
            "type": "Unigram",
            "vocab": model["vocab"],
            "unk_id": model.get("unk_id"),
            "byte_fallback": bool(model.get("byte_fallback")),
        },
    }
    return Rules(steps, {text: number for number, (text, _) in enumerate(model["vocab"])}, implied)


def _read_sentencepiece(path: Path) -> tuple[Json, str, list[str]]:
    """The model, its table of characters to normalise, and its control tokens."""
    from google.protobuf.message import DecodeError

    try:
        from sentencepiece import sentencepiece_model_pb2
    except Exception as error:  # Or protobuf's VersionError, if it is older than the proto's compiler.
        raise RequestError(
            f"reading it needs the sentencepiece package and a recent protobuf ({describe(error)}): "
            "pip install --upgrade 'jaxenc[text]' protobuf"
        ) from None
    proto = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError:
        proto.Clear()
    if not (proto.HasField("trainer_spec") and proto.HasField("normalizer_spec")):
        raise RequestError("this is no SentencePiece model, or it is cut short. Download it again.")
    trainer = proto.trainer_spec
    if trainer.model_type != trainer.UNIGRAM:
        raise RequestError("this SentencePiece model is not a unigram model, as T5's are.")
    vocabulary = [(piece.piece, piece.score) for piece in proto.pieces]
    model = {"vocab": vocabulary, "unk_id": trainer.unk_id, "byte_fallback": trainer.byte_fallback}
    controls = [piece.piece for piece in proto.pieces if piece.type == piece.CONTROL]
    return model, base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode(), controls


TOKENIZER = TokenizerKind({"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}, _tokenizer_rules)


class PositionBias(nnx.Module):
    """A score for each head and each bucket of distances. Near ones have a bucket each, far ones share."""

    def __init__(self, config: T5Architecture) -> None:
        self.weight = parameter(config.buckets, config.heads)
        self.buckets, self.max_distance = config.buckets, config.max_distance

    def __call__(self, length: int) -> jax.Array:
        """`[heads, key, query]`."""
        offsets = jnp.arange(length)[:, None] - jnp.arange(length)[None]
        by_distance = distance_buckets(length, self.buckets // 2, self.max_distance)
        # Comparisons and a product, because a TPU is slow to gather.
        starts = np.searchsorted(by_distance, np.arange(1, self.buckets // 2))
        buckets = (abs(offsets)[..., None] >= starts[None, None]).sum(axis=-1)
        chosen = jax.nn.one_hot(buckets + (offsets > 0) * (self.buckets // 2), self.buckets)
        return jnp.einsum("kqb,bh->hkq", chosen, self.weight[...].astype(jnp.float32), precision="highest")


def distance_buckets(length: int, count: int, max_distance: int) -> np.ndarray:
    """The bucket of each distance below `length`. In float32, since some fall on a bucket's very edge."""
    exact, distances = count // 2, np.arange(length)
    ratios = np.maximum(distances, exact).astype(np.float32) / exact
    logarithms = np.log(ratios.astype(np.float64)).astype(np.float32)  # The same on every machine.
    far = exact + (logarithms / math.log(max_distance / exact) * (count - exact)).astype(int)
    return np.where(distances < exact, distances, np.minimum(far, count - 1))


class Attention(nnx.Module):
    def __init__(self, config: T5Architecture) -> None:
        inner = config.heads * config.head_width
        self.q = Linear(config.width, inner, bias=False)
        self.k = Linear(config.width, inner, bias=False)
        self.v = Linear(config.width, inner, bias=False)
        self.o = Linear(inner, config.width, bias=False)
        self.relative_attention_bias = PositionBias(config) if config.bias_in_each_layer else None


class AttentionLayer(nnx.Module):
    def __init__(self, config: T5Architecture) -> None:
        self.layer_norm = RMSNorm(config.width, config.epsilon)
        self.SelfAttention = Attention(config)


class FeedForward(nnx.Module):
    def __init__(self, config: T5Architecture) -> None:
        if config.gated:
            self.wi_0 = Linear(config.width, config.hidden_width, bias=False)
            self.wi_1 = Linear(config.width, config.hidden_width, bias=False)
        else:
            self.wi = Linear(config.width, config.hidden_width, bias=False)
        self.wo = Linear(config.hidden_width, config.width, bias=False)
        self.activation, self.gated = config.activation, config.gated

    def __call__(self, x: jax.Array) -> jax.Array:
        activation = ACTIVATIONS[self.activation]
        return self.wo(activation(self.wi_0(x)) * self.wi_1(x) if self.gated else activation(self.wi(x)))


class FeedForwardLayer(nnx.Module):
    def __init__(self, config: T5Architecture) -> None:
        self.layer_norm = RMSNorm(config.width, config.epsilon)
        self.DenseReluDense = FeedForward(config)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.DenseReluDense(self.layer_norm(x))


class Block(nnx.Module):
    def __init__(self, config: T5Architecture) -> None:
        self.layer = nnx.List[Any]([AttentionLayer(config), FeedForwardLayer(config)])
        self.heads = config.heads

    def __call__(self, x: jax.Array, tokens: Tokens, bias: jax.Array | None) -> jax.Array:
        norm, attention, feed_forward = self.layer[0].layer_norm, self.layer[0].SelfAttention, self.layer[1]
        if bias is None:
            bias = attention.relative_attention_bias(tokens.visible.shape[1])

        def project(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            normed = norm(x)
            return attention.q(normed), attention.k(normed), attention.v(normed)  # T5 doesn't scale q.

        def finish(x: jax.Array, mixed: jax.Array) -> jax.Array:
            return feed_forward(x + attention.o(mixed))

        return tokens.apply(SplitLayer(project, BiasedAttention(self.heads, bias, tokens.dtype), finish), x)


_WAN_NAMES = Naming(
    "Wan's own checkpoint",
    (
        ("^token_embedding.", "^embed_tokens."),
        ("^norm.", "^final_layer_norm."),
        ("^blocks.", "^block."),
        (".norm1.", ".layer.0.layer_norm."),
        (".norm2.", ".layer.1.layer_norm."),
        (".attn.", ".layer.0.SelfAttention."),
        (".pos_embedding.embedding.", ".layer.0.SelfAttention.relative_attention_bias."),
        (".ffn.gate.0.", ".layer.1.DenseReluDense.wi_0."),
        (".ffn.fc1.", ".layer.1.DenseReluDense.wi_1."),
        (".ffn.fc2.", ".layer.1.DenseReluDense.wo."),
    ),
)


class T5Network(nnx.Module):
    unused_weights: ClassVar[tuple[str, ...]] = ("decoder.", "lm_head.")
    float32_weights: ClassVar[tuple[str, ...]] = ("position_bias", "relative_attention_bias")

    def __init__(self, config: T5Architecture) -> None:
        self.config = config
        self.embed_tokens = Embedding(config.vocab_size, config.width)
        self.position_bias = None if config.bias_in_each_layer else PositionBias(config)
        self.block = Stack(Block(config), config.layers)
        self.final_layer_norm = RMSNorm(config.width, config.epsilon)

    def stored_names(self, name: str) -> list[str]:
        if name == "position_bias.weight":
            return ["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        shared = ["shared.weight"] if name == "embed_tokens.weight" else []
        return [*shared, f"encoder.{name}", _WAN_NAMES.to_theirs(name)]

    def __call__(self, ids: jax.Array, tokens: Tokens, depth: int, *, normed: bool) -> tuple[jax.Array, None]:
        """As in transformers, the last layer's states are always normed, and no others are."""
        bias = None if self.position_bias is None else self.position_bias(ids.shape[1])
        x = self.block(tokens.flatten(self.embed_tokens(ids)), 0, depth, tokens, bias)
        x = tokens.map(self.final_layer_norm, x) if depth == self.config.layers else x
        return tokens.unflatten(x), None
