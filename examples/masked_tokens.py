"""Trains a small masked-token model on an encoded dataset, then samples from it by iterative unmasking.

    python examples/masked_tokens.py --input=codes --grid=samples.png

It is conditioned on `label`, or on a stored text embedding (`--condition=text_embedding`). The defaults
suit a laptop and show the plumbing; good pictures need far more data, width and steps.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax import nnx
from PIL import Image

import jaxenc

INPUT = flags.DEFINE_string("input", None, "A dataset of `image_codes`.", required=True)
GRID = flags.DEFINE_string("grid", "samples.png", "The PNG file for the samples.")
CONDITION = flags.DEFINE_string("condition", None, "A field of labels or embeddings. By default any `label`.")
STEPS = flags.DEFINE_integer("steps", 200, "Optimiser steps.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 4, "Records in each step, and samples drawn.", lower_bound=1)
WIDTH = flags.DEFINE_integer("width", 64, "The model's channels.", lower_bound=1)
ROUNDS = 12


class Model(nnx.Module):
    """Predicts every code of a grid from those that aren't masked. The mask id is `vocabulary`."""

    def __init__(self, vocabulary: int, grid: Sequence[int], conditions: int, width: int, rngs: nnx.Rngs):
        self.mask_id = vocabulary
        self.embed = nnx.Embed(vocabulary + 1, width, rngs=rngs)
        self.place = nnx.Param(0.02 * jax.random.normal(rngs.params(), (*grid, width)))
        self.condition = nnx.Linear(conditions, width, rngs=rngs)
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(3)])
        self.mixers = nnx.List([nnx.Conv(width, width, (3, 3), rngs=rngs) for _ in range(3)])
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, codes: jax.Array, condition: jax.Array) -> jax.Array:
        x = self.embed(codes) + self.place[...] + self.condition(condition)[:, None, None]
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x += mixer(nnx.gelu(norm(x + x.mean(axis=(1, 2), keepdims=True))))
        return self.head(x)


def condition_of(batch: dict[str, Any], name: str | None, classes: int) -> np.ndarray:
    """`[batch, n]`: a label, one-hot, or the mean of an embedding's real rows."""
    if name is None:
        return np.zeros((len(batch["image_codes"]), 1), np.float32)
    value = batch[name]
    if value.ndim == 1:
        return (value[:, None] == np.arange(classes)).astype(np.float32)
    if value.ndim == 2:
        return value.astype(np.float32)
    real = batch.get(f"{name}_mask", np.ones(1)).reshape(len(value) if f"{name}_mask" in batch else 1, -1, 1)
    real = np.broadcast_to(real, value.shape)
    return ((value * real).sum(1) / np.maximum(real.sum(1), 1)).astype(np.float32)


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
    try:
        dataset = jaxenc.open_dataset(INPUT.value)
        name = CONDITION.value or ("label" if "label" in dataset.manifest["fields"] else None)
        fields = ["image_codes", *filter(None, [name])]
        batches, tokenizer = (
            iter(jaxenc.training_batches(dataset, BATCH_SIZE.value, fields=fields)),
            dataset.tokenizer(),
        )
    except ValueError as error:
        raise SystemExit(error) from None
    if tokenizer.codebook_size is None:
        raise SystemExit(f"This example needs the codes of a VQ model, and {tokenizer.name} isn't one.")
    classes = len(dataset.manifest["classes"]) or 1000
    batch = next(batches)
    grid, conditions = batch["image_codes"].shape[1:], condition_of(batch, name, classes).shape[1]
    model = Model(tokenizer.codebook_size, grid, conditions, WIDTH.value, nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(3e-3, STEPS.value)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)

    losses = []
    for step, batch in zip(range(1, STEPS.value + 1), batches, strict=False):
        condition = condition_of(batch, name, classes)
        losses.append(train_step(model, optimizer, batch["image_codes"], condition, jax.random.key(step)))
        if step % 20 == 0 or step == STEPS.value:
            print(f"step {step}: loss {np.mean(losses[-20:]):.3f}", flush=True)

    codes = jnp.full(batch["image_codes"].shape, model.mask_id)
    for done in range(1, ROUNDS + 1):
        codes = unmask(model, codes, condition, done / ROUNDS, jax.random.key(-done))
    Image.fromarray(np.concatenate(tokenizer.decode(codes), axis=1)).save(GRID.value)
    print(f"Samples: {GRID.value}")


if __name__ == "__main__":
    app.run(main)
