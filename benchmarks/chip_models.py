"""A `Case` as a job's `Encoder`, with seeded weights that are never on disk."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from chip_cases import Case
from flax import nnx

from jaxenc.models.encoders.pictures import PictureEncoder
from jaxenc.models.encoders.protocol import Encoder, ItemType, Step
from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.families.ldm.architecture import Architecture as LdmArchitecture
from jaxenc.models.families.protocol import Precision
from jaxenc.models.families.wan.architecture import Architecture as WanArchitecture
from jaxenc.models.loading.weights import outline
from jaxenc.models.text.settings import TextSettings
from jaxenc.models.tokenizer import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "models"))
from text_models import write_clip_tokenizer, write_json

_ARCHITECTURES: dict[str, Callable[..., Any]] = {"ldm": LdmArchitecture, "wan": WanArchitecture}


class SeededModel:
    """Its weights stay on the host. A text model's config and tokenizer are written into `folder`."""

    def __init__(self, case: Case, folder: Path) -> None:
        self.case, self._folder = case, folder
        self.is_text = case.family not in _ARCHITECTURES
        self.item = ItemType(case.item, "int32" if self.is_text else "uint8")
        if self.is_text:
            self._write_text_files()
            self._weights = _seeded(self.encoder("fast").step(self.item, "gpu").params, inputs_last=True)
        else:
            graph, state = outline(_ARCHITECTURES[case.family](**case.ours))
            weights = jax.device_put(_seeded(state, inputs_last=False), jax.devices("cpu")[0])
            self._weights = nnx.merge(graph, weights)

    def encoder(self, precision: Precision) -> Encoder:
        if self.is_text:
            settings = TextSettings(text_model=str(self._folder), text_length=self.case.item[0])
            return load_text_encoder(settings, precision=precision, store_dtype="float32", weights=False)
        shape = self._weights.architecture
        tokenizer = Tokenizer(
            name=self.case.family,
            kind="vq" if shape.codebook_size else "kl",
            stride=shape.stride,
            time_stride=shape.time_stride,
            codebook_size=shape.codebook_size or None,
            pixel_range="signed",
            precision=precision,
            resolution=self.case.item[-2],
            scale=None,
            shift=None,
            weights_hash=repr(self.case),
            autoencoder=self._weights,
        )
        return PictureEncoder(tokenizer, [(self.case.item[-3], self.case.item[-2])])

    def step(self, precision: Precision, platform: str) -> Step:
        step = self.encoder(precision).step(self.item, platform)
        return Step(step.function, self._weights) if self.is_text else step

    def batch_size(self, precision: Precision, device: Any) -> int:
        """A text model holds bfloat16 weights at either precision, as it does from a published checkpoint."""
        return self.encoder("fast" if self.is_text else precision).batch_size(self.item, device, 0)

    def example(self) -> np.ndarray:
        """Blocks of random colours with noise; or token ids plus one, the last quarter being padding."""
        random = np.random.default_rng(0)
        if self.is_text:
            ids = random.integers(4, 256, self.case.item, np.int32)
            ids[len(ids) * 3 // 4 :] = 0
            return ids
        *frames, height, width, _ = self.case.item
        blocks = random.integers(0, 224, (*frames, height // 8, width // 8, 3)).repeat(8, -3).repeat(8, -2)
        return (blocks + random.integers(0, 32, self.case.item)).astype(np.uint8)

    def _write_text_files(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "config.json").write_text(json.dumps(self.case.ours))
        if self.case.family == "clip":
            write_clip_tokenizer(self._folder)
        else:
            write_json(self._folder / "tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"})


def _seeded(shapes: Any, *, inputs_last: bool) -> Any:
    """Weights that keep activations near 1. The layers of a text model's stack are all alike."""
    random = np.random.default_rng(0)

    def fill(path: Any, leaf: Any) -> np.ndarray:
        name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        shape = leaf.shape[1:] if ".each." in name else leaf.shape
        noise = random.standard_normal(shape, np.float32)
        if len(shape) == 1:
            noise = 0.1 * noise + (0 if name.endswith("bias") else 1)
        elif "embed" not in name:
            noise /= np.sqrt(shape[-1] if inputs_last else np.prod(shape[:-1]), dtype=np.float32)
        if name.endswith("SelfAttention.q.weight"):  # T5 doesn't scale its scores.
            noise /= 8
        return np.broadcast_to(noise.astype(jnp.dtype(leaf.dtype)), leaf.shape)

    return jax.tree.map_with_path(fill, shapes)
