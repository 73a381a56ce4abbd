"""A `Tokenizer` as an `Encoder`: pictures and clips to codes, moments or pixels."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.format.specs import CHANNEL, HEIGHT, TIME, VIEW, WIDTH, Role, Spec
from jaxenc.models.encoder import CutSample, ItemType, Step, Task
from jaxenc.models.tokenizer import Tokenizer

_DESCRIBED = ("kind", "weights_hash", "pixel_range", "precision", "stride", "codebook_size")
_USUAL_FRAMES = 16


@dataclasses.dataclass(frozen=True)
class _FrameByFrame:
    role: Role
    dtype: str
    stride: int
    channels: tuple[int, ...]

    def __call__(self, sample: CutSample) -> list[Task]:
        tasks = []
        for name, views, has_view_axis, is_clip in sample.pictures:
            spec = self.spec(has_view_axis and len(views), is_clip and len(views[0]), views[0][0].shape)
            field = f"{name}_moments" if self.role == "moments" else f"{name}_codes"
            tasks.append(Task([frame for view in views for frame in view], ((field, spec),)))
        return tasks

    @functools.lru_cache(256)  # noqa: B019 - A process makes few of these, and they are small.
    def spec(self, views: int, frames: int, size: tuple[int, ...]) -> Spec:
        """0 views or frames means no such axis."""
        sizes = {VIEW: views, TIME: frames, HEIGHT: size[0] // self.stride, WIDTH: size[1] // self.stride}
        sizes[CHANNEL] = self.channels[0] if self.channels else 0
        present = {axis: length for axis, length in sizes.items() if length}
        return Spec(self.dtype, tuple(present.values()), tuple(present), self.role)


class PictureEncoder:
    constants: Sequence[Task] = ()
    items_repeat = False

    def __init__(
        self,
        tokenizer: Tokenizer,
        sizes: Sequence[tuple[int, int]],
        *,
        view_shape: tuple[int, ...] = (),
        store_dtype: str | None = None,
        batch_size: int | None = None,
        config: str | None = None,
        frames: int | None = None,
    ) -> None:
        """`sizes` are the heights and widths that pictures may have: one, or the buckets.

        `frames` is `--frames` as it was given, or None.
        """
        self.tokenizer, self.name, self._batch_size = tokenizer, tokenizer.name, batch_size
        self._steps: dict[str, Step] = {}
        self.frames = self.frame_count(frames)
        for height, width in sizes:
            if height % tokenizer.stride or width % tokenizer.stride:
                flag = "buckets" if len(sizes) > 1 else "resolution"
                raise RequestError(
                    f"--{flag}={height}x{width}: {self.name} needs multiples of {tokenizer.stride}"
                )
        self.prepare = self._stored = _stored_form(tokenizer, store_dtype)
        self.runs_on_device = tokenizer.autoencoder is not None
        self.expected_items = [ItemType((*sizes[0], 3), "uint8")] if len(sizes) == 1 else []
        self.identity: Mapping[str, Any] = {
            name: getattr(tokenizer, name) for name in ("weights_hash", "pixel_range", "precision")
        }
        is_narrow = self._stored.dtype == "float16"
        self.format_version = 2 if is_narrow else 1
        remedy = "--store_dtype=float32 or --precision=exact" if is_narrow else "--precision=exact"
        self.overflow_reason = f"the model gave non-finite values; try {remedy}"
        at = f"{sizes[0][0]}x{sizes[0][1]}" if len(sizes) == 1 else f"{len(sizes)} sizes"
        self.summary = f"Model {self.name} at {at}"
        if self.runs_on_device:
            self.summary += f", pixel range {tokenizer.pixel_range}, {tokenizer.precision} precision"
        shapes = zip(*(self._stored.spec(0, 0, size).shape for size in sizes), strict=True)
        is_path = self.name not in ("tiny", "pixels") and os.path.exists(self.name)
        self.description: Mapping[str, Any] = {
            "model": {
                "name": os.path.abspath(self.name) if is_path else self.name,
                "config": config and os.path.abspath(config),
                **{name: getattr(tokenizer, name) for name in _DESCRIBED},
                **tokenizer.normalization.to_entries(),
                "frame_shape": [lengths[0] if len(set(lengths)) == 1 else None for lengths in shapes],
                "view_shape": list(view_shape),
            }
        }

    def frame_count(self, asked: int | None) -> int:
        """The frames of a full clip: the model's default, or `asked` if the model can take that many."""
        stride = self.tokenizer.time_stride
        if asked is None:
            return _USUAL_FRAMES + (1 - _USUAL_FRAMES) % stride
        if extra := (asked - 1) % stride:
            raise RequestError(
                f"--frames={asked}: {self.name} takes {stride}k+1 frames;"
                f" the nearest are {asked - extra} and {asked - extra + stride}"
            )
        return asked

    def clip_item(self, height: int, width: int) -> ItemType:
        """What the step is given for a full clip: the clip itself, or one frame of it for a 2-D model."""
        frames = (self.frames,) if self.tokenizer.time_stride > 1 and self.frames > 1 else ()
        return ItemType((*frames, height, width, 3), "uint8")

    @property
    def weight_bytes(self) -> int:
        import jax

        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.tokenizer.autoencoder)) // 2  # The encoder.

    def step(self, item: ItemType, platform: str) -> Step:
        import jax.numpy as jnp

        from jaxenc.models.steps import encode_step

        model, dtype = self.tokenizer, self._stored.dtype
        assert model.autoencoder is not None
        if platform not in self._steps:
            encode, params = encode_step(model.autoencoder, model.pixel_range, model.precision, platform)

            def step(params: Any, images: Any) -> tuple[tuple[Any, ...], Any]:
                codes, finite = encode(params, images)
                stored = codes.astype(dtype)
                if dtype == "float16":
                    finite &= jnp.isfinite(stored).reshape(len(stored), -1).all(axis=1)
                return (stored,), finite

            self._steps[platform] = Step(step, params)
        return self._steps[platform]

    def batch_size(self, item: ItemType, device: Any, reserved_bytes: int) -> int:
        from jaxenc.models.backend import default_batch_size

        assert self.tokenizer.autoencoder is not None
        architecture, (height, width, _) = self.tokenizer.autoencoder.architecture, item.shape
        return self._batch_size or default_batch_size(
            architecture, height, width, self.tokenizer.precision, device, reserved_bytes
        )

    def working_bytes(self, item: ItemType) -> int:
        from jaxenc.models.backend import working_bytes

        assert self.tokenizer.autoencoder is not None
        return working_bytes(self.tokenizer.autoencoder.architecture, *item.shape[:2])


def _stored_form(tokenizer: Tokenizer, store_dtype: str | None) -> _FrameByFrame:
    """Codes are stored in the smallest unsigned type that holds them."""
    if tokenizer.autoencoder is None:
        return _FrameByFrame("pixels", "uint8", 1, (3,))
    if tokenizer.codebook_size is None:
        channels = 2 * tokenizer.autoencoder.architecture.embed_dim
        return _FrameByFrame("moments", store_dtype or "float32", tokenizer.stride, (channels,))
    bits = next(bits for bits in (8, 16, 32) if tokenizer.codebook_size <= 2**bits)
    return _FrameByFrame("codes", f"uint{bits}", tokenizer.stride, ())
