"""Trains a small masked-token model on an encoded dataset, then samples from it by iterative unmasking.

    python examples/masked_tokens.py --input=codes --grid=samples.png

It is conditioned on the embeddings of `--text_model`, a label, a stored array or the words of a caption,
and takes buckets. The defaults suit a laptop and show the plumbing; good pictures need far more data,
width and steps.
"""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx
from PIL import Image

import jaxenc

INPUT = flags.DEFINE_string("input", None, "A dataset of VQ codes.", required=True)
GRID = flags.DEFINE_string("grid", "samples.png", "The PNG file for the samples.")
CONDITION = flags.DEFINE_string("condition", None, "A field of labels, embeddings or text.")
STEPS = flags.DEFINE_integer("steps", 100, "Optimiser steps.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 4, "Records in each step, and samples drawn.", lower_bound=1)
WIDTH = flags.DEFINE_integer("width", 64, "The model's channels.", lower_bound=1)
ROUNDS = 12
CAPTION_DROPOUT = 0.1  # So that the model also learns the empty caption, which guidance needs.
WORDS = 1024  # Words, and labels without a list of classes, are hashed into this many.


class Model(nnx.Module):
    """Predicts every code of a grid from those that aren't masked. The mask id is `vocabulary`."""

    def __init__(self, vocabulary: int, grid: Sequence[int], conditions: int, width: int, rngs: nnx.Rngs):
        self.mask_id = vocabulary
        self.embed = nnx.Embed(vocabulary + 1, width, rngs=rngs)
        self.place = nnx.Param(0.02 * jax.random.normal(rngs.params(), (*grid, width)))
        self.condition = nnx.Linear(conditions, width, rngs=rngs)
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(3)])
        self.mixers = nnx.List([nnx.Linear(3 * width, width, rngs=rngs) for _ in range(3)])
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, codes: jax.Array, condition: jax.Array) -> jax.Array:
        place = self.place[: codes.shape[1], : codes.shape[2]]  # Buckets share the largest grid's.
        x = self.embed(codes) + place + self.condition(condition)[:, None, None]
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            h = nnx.relu(norm(x))  # Each place sees itself, its row and its column.
            x += mixer(jnp.concatenate([h, h + h.mean(1, keepdims=True), h + h.mean(2, keepdims=True)], -1))
        return self.head(x)


def usual_condition(fields: dict[str, Any]) -> str | None:
    embeddings = [n for n, field in fields.items() if field.get("role") == "embedding"]
    arrays = [n for n, field in fields.items() if "role" not in field and "float" in field.get("dtype", "")]
    return next((name for name in (*embeddings, "label", *arrays, "caption") if name in fields), None)


def condition_of(batch: dict[str, Any], name: str, classes: int) -> np.ndarray:
    """`[batch, n]`: a label, one-hot; a bag of words; or the mean of an embedding's real rows."""
    value = batch[name]
    if value.dtype.kind in "ib" and value.ndim == 1:
        return (value[:, None] % classes == np.arange(classes)).astype(np.float32)
    if value.dtype == object:
        words = ([zlib.crc32(word) % WORDS for word in str(text).lower().encode().split()] for text in value)
        return np.array([np.isin(np.arange(WORDS), bag) for bag in words], np.float32)
    rows = value.reshape(len(value), -1, value.shape[-1] if value.ndim > 1 else 1).astype(np.float32)
    real = batch.get(f"{name}_mask", np.ones(0))
    count = real.sum(1, keepdims=True) if real.ndim == 2 else rows.shape[1]  # The padding is zeros.
    return (rows.sum(1) / np.maximum(count, 1)).astype(np.float32)


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, codes: Any, condition: Any, key: Any) -> jax.Array:
    share_key, mask_key = jax.random.split(key)
    share = jnp.cos(jax.random.uniform(share_key, (len(codes), 1, 1)) * jnp.pi / 2)
    masked = jax.random.uniform(mask_key, codes.shape) < share

    def loss_of(model: Model) -> jax.Array:
        logits = model(jnp.where(masked, model.mask_id, codes), condition)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, codes)
        return (losses * masked).sum() / jnp.maximum(masked.sum(), 1)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def unmask(model: Model, codes: Any, condition: Any, done: float, key: Any) -> jax.Array:
    """Draws every masked code, then masks the least sure of them again: fewer as `done` nears 1."""
    logits = jax.nn.log_softmax(model(codes, condition))
    drawn, masked = jax.random.categorical(key, logits), codes == model.mask_id
    sureness = jnp.take_along_axis(logits, drawn[..., None], -1)[..., 0]
    sureness += 4 * (1 - done) * jax.random.gumbel(jax.random.fold_in(key, 1), codes.shape)
    rank = (
        jnp.where(masked, sureness, jnp.inf).reshape(len(codes), -1).argsort().argsort().reshape(codes.shape)
    )
    again = rank < jnp.floor(codes[0].size * jnp.cos(done * jnp.pi / 2))
    return jnp.where(again, model.mask_id, jnp.where(masked, drawn, codes))


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    Path(GRID.value).parent.mkdir(parents=True, exist_ok=True)
    try:
        dataset = jaxenc.open_dataset(INPUT.value)
        fields, made_by = dataset.manifest["fields"], dataset.manifest["model"]
        if made_by["kind"] != "vq" or not len(dataset):
            raise ValueError(f"This example needs the codes of a VQ model, and {INPUT.value} has none.")
        pictures = max(
            (n for n in fields if fields[n].get("role") == "codes"), key=lambda n: fields[n]["count"]
        )
        name = CONDITION.value or usual_condition(fields)
        *outer, rows, columns = fields[pictures]["largest"]
        batches = jaxenc.training_batches(
            dataset,
            BATCH_SIZE.value,
            fields=[pictures, name or pictures],
            lengths={pictures: 1} if len(outer) > len(made_by["view_shape"]) else {},  # One frame of a clip.
            caption_dropout=CAPTION_DROPOUT if name in dataset.constants else 0,
        )
        tokenizer = dataset.tokenizer()
    except ValueError as error:
        raise SystemExit(error) from None
    print(f"Training on {len(dataset):,} records of {pictures}, conditioned on {name or 'nothing'}.")
    grid, classes = (rows, columns), len(dataset.manifest["classes"]) or WORDS

    def inputs_of(batch: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        condition = (
            condition_of(batch, name, classes) if name else np.zeros((BATCH_SIZE.value, 1), np.float32)
        )
        return batch[pictures].reshape(-1, *batch[pictures].shape[-2:]), condition

    stream = map(inputs_of, batches)
    codes, condition = next(stream)
    model = Model(made_by["codebook_size"], grid, condition.shape[1], WIDTH.value, nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(1e-2, STEPS.value)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)

    losses = []
    for step in range(1, STEPS.value + 1):
        losses.append(train_step(model, optimizer, *next(stream), jax.random.key(step)))
        if step % 20 == 0 or step == STEPS.value:
            print(f"step {step}: loss {np.mean(losses[-20:]):.3f}", flush=True)

    drawn = jnp.full(codes.shape, model.mask_id, jnp.int32)  # For the first batch's conditions.
    for done in range(1, ROUNDS + 1):
        drawn = unmask(model, drawn, condition, done / ROUNDS, jax.random.key(STEPS.value + done))
    samples = tokenizer.decode(drawn)
    lines = max(n for n in range(1, math.isqrt(len(samples)) + 1) if len(samples) % n == 0)
    sheet = np.vstack([np.hstack(list(row)) for row in np.split(samples, lines)])
    Image.fromarray(sheet).save(GRID.value, "PNG")
    print(f"Samples: {GRID.value}")


if __name__ == "__main__":
    app.run(main)
