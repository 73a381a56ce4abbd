"""A `Tokenizer` as an `Encoder`: pictures and clips to codes, moments or pixels."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.format.notes import Note
from jaxenc.format.specs import CHANNEL, HEIGHT, TIME, VIEW, WIDTH, Role, Spec
from jaxenc.models import flat
from jaxenc.models.encoders.protocol import CutSample, Encoder, ItemType, Step, Task
from jaxenc.models.families.protocol import Architecture
from jaxenc.models.loading.presets import BUILT_IN
from jaxenc.models.tokenizer import Tokenizer
from jaxenc.models.tokenizer_inputs import frame_count_problem

_DESCRIBED = ("kind", "weights_hash", "pixel_range", "precision", "stride", "codebook_size")
_USUAL_FRAMES = 16


@dataclasses.dataclass(frozen=True, eq=False)
class _FrameByFrame:
    """Makes each frame an item."""

    role: Role
    dtype: str
    stride: int
    channels: int
    """0 for codes, which have no such axis."""
    capacities: Mapping[tuple[int, ...], int]
    """For each height and width, where items are flat. Otherwise it is empty."""

    def __call__(self, sample: CutSample) -> list[Task]:
        tasks = []
        for name, views, has_view_axis, is_clip, is_reference, _ in sample.pictures:
            items, frames = self.clip_items(views, sample.notes) if is_clip else (self.still_items(views), 0)
            spec = self.spec(len(views) if has_view_axis else 0, frames, views[0][0].shape, is_reference)
            field = f"{name}_moments" if self.role == "moments" else f"{name}_codes"
            tasks.append(Task(items, ((field, spec),), len(views) * self.frames_in(frames)))
        return tasks

    def frame_items(self, frames: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(self.stacked(frames) if self.capacities else frames)

    def still_items(self, views: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        return self.frame_items([view[0] for view in views])

    def stacked(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        """Frames of one size, each as the step takes it."""
        return (
            flat.packed(frames, self.capacities[frames[0].shape[:2]]) if self.capacities else np.stack(frames)
        )

    def frames_in(self, stored: int) -> int:
        """The frames of one view, of which `stored` are kept. A still has 0."""
        return max(1, stored)

    def clip_items(
        self, views: Sequence[Sequence[np.ndarray]], notes: list[Note]
    ) -> tuple[list[np.ndarray], int]:
        """The items, and the frames that are stored for each view."""
        return self.frame_items([frame for view in views for frame in view]), len(views[0])

    @functools.lru_cache(256)  # noqa: B019 - A process makes few of these, and they are small.
    def spec(self, views: int, frames: int, size: tuple[int, ...], is_reference: bool = False) -> Spec:
        """0 views or frames means no such axis."""
        sizes = {VIEW: views, TIME: frames, HEIGHT: size[0] // self.stride, WIDTH: size[1] // self.stride}
        present = {axis: length for axis, length in (sizes | {CHANNEL: self.channels}).items() if length}
        return Spec(self.dtype, tuple(present.values()), tuple(present), self.role, is_reference)


@dataclasses.dataclass(frozen=True, eq=False)
class WholeClips(_FrameByFrame):
    """Makes each view of a clip one item, for a causal model."""

    time_stride: int
    full_frames: int

    def frames_in(self, stored: int) -> int:
        return 1 + max(0, stored - 1) * self.time_stride

    def clip_items(
        self, views: Sequence[Sequence[np.ndarray]], notes: list[Note]
    ) -> tuple[list[np.ndarray], int]:
        chunks, extra = divmod(len(views[0]) - 1, self.time_stride)
        if extra:
            message = f"the clip's last frames were dropped, since the model takes {self.time_stride}k+1"
            note = Note("cut_clips", message)
            if note not in notes:
                notes.append(note)
        if not chunks:
            return self.still_items(views), 1
        # Each length is compiled anew, so a short clip is padded to one of a few. Later frames don't change
        # earlier latents, and the spec cuts theirs off.
        kept = 1 + chunks * self.time_stride
        padded = max(kept, min(1 + (self.time_stride << (chunks - 1).bit_length()), self.full_frames))
        return [
            self.stacked([*view[:kept], *[view[kept - 1]] * (padded - kept)]) for view in views
        ], 1 + chunks


class PictureEncoder(Encoder):
    constants = ()
    reads_pictures, items_repeat = True, False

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

        With several, the step's items are `flat`, so that few programs serve them all.
        `frames` is `--frames` as it was given, or None.
        """
        self.tokenizer, self.name, self._batch_size = tokenizer, tokenizer.name, batch_size
        self._steps: dict[tuple[str, bool], Step] = {}
        self.frames = self.frame_count(frames)
        for height, width in sizes:
            if height % tokenizer.stride or width % tokenizer.stride:
                flag = "buckets" if len(sizes) > 1 else "resolution"
                raise RequestError(
                    f"--{flag}={height}x{width}: {self.name} needs multiples of {tokenizer.stride}"
                )
        self._sizes, self._is_flat = tuple(sizes), len(sizes) > 1 and tokenizer.has_weights
        groups = flat.by_capacity(self._sizes) if self._is_flat else {}
        capacities = {size: capacity for capacity, group in groups.items() for size in group}
        self.prepare = self._stored = _stored_form(tokenizer, store_dtype, self.frames, capacities)
        self.runs_on_device, self.weight_bytes = tokenizer.has_weights, 0
        if tokenizer.autoencoder is not None:
            import jax

            self.weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(tokenizer.autoencoder.encoder))
        # A causal model has one step for stills and another for clips, and the input may hold only one kind.
        stills = {self.clip_item(*size) for size in sizes}
        self.expected_items = list(stills) if len(stills) == 1 and not tokenizer.causal else []
        self.identity = {
            name: getattr(tokenizer, name) for name in ("weights_hash", "pixel_range", "precision")
        }
        is_narrow = self._stored.dtype == "float16"
        remedy = "--store_dtype=float32 or --precision=exact" if is_narrow else "--precision=exact"
        self.overflow_reason = f"the model gave non-finite values; try {remedy}"
        self.summary = _summary(tokenizer, sizes)
        shapes = zip(*(self._stored.spec(0, 0, size).shape for size in sizes), strict=True)
        is_path = self.name not in BUILT_IN and os.path.exists(self.name)
        self.description = {
            "model": {
                "name": os.path.abspath(self.name) if is_path else self.name,
                "config": config and os.path.abspath(config),
                **{name: getattr(tokenizer, name) for name in _DESCRIBED},
                **tokenizer.normalization.to_entries(),
                **({"time_stride": tokenizer.time_stride, "causal": True} if tokenizer.causal else {}),
                "frame_shape": [lengths[0] if len(set(lengths)) == 1 else None for lengths in shapes],
                "view_shape": list(view_shape),
            }
        }

    def frame_count(self, asked: int | None) -> int:
        """The frames of a full clip: the model's default, or `asked` if the model can take that many."""
        stride = self.tokenizer.time_stride
        if asked is None:
            return _USUAL_FRAMES + (1 - _USUAL_FRAMES) % stride
        if problem := frame_count_problem(asked, self.name, stride):
            raise RequestError(f"--frames={asked}: {problem}")
        return asked

    def clip_item(self, height: int, width: int) -> ItemType:
        """What the step is given for a full clip: the clip itself, or one frame of it for a 2-D model."""
        frames = (self.frames,) if self.tokenizer.causal and self.frames > 1 else ()
        frame = (
            flat.item_shape(self._stored.capacities[height, width]) if self._is_flat else (height, width, 3)
        )
        return ItemType((*frames, *frame), "uint8")

    def items_of(self, pixels: np.ndarray) -> np.ndarray:
        """Stills `[n, H, W, 3]`, or a causal model's clips `[n, T, H, W, 3]`, as the step takes them."""
        items = self._stored.stacked(list(pixels.reshape(-1, *pixels.shape[-3:])))
        return items.reshape(*pixels.shape[:-3], *items.shape[1:])

    def pixels_of(self, items: np.ndarray) -> np.ndarray:
        """The inverse of `items_of`."""
        return flat.unpacked(items) if self._is_flat else items

    def results_for(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """The step's outputs for `items_of(pixels)`, in their own shape and without padding."""
        frames = 1 + (pixels.shape[1] - 1) // self.tokenizer.time_stride if pixels.ndim == 5 else 0
        shape = self._stored.spec(0, frames, pixels.shape[-3:]).shape
        return outputs.reshape(len(pixels), -1)[:, : math.prod(shape)].reshape(-1, *shape)

    def step(self, item: ItemType, platform: str) -> Step:
        from jaxenc.models import steps

        model, dtype, is_clip = self.tokenizer, self._stored.dtype, _is_clip(item)
        assert model.autoencoder is not None
        if (platform, is_clip) not in self._steps:
            settings = (model.autoencoder, model.pixel_range, model.precision, platform)
            if self._is_flat and is_clip:
                encode, params = steps.encode_flat_clip_step(*settings, self._sizes, self.frames)
            elif self._is_flat:
                encode, params = steps.encode_flat_step(*settings, self._sizes)
            elif is_clip:
                encode, params = steps.encode_clip_step(*settings, self.frames)
            else:
                encode, params = steps.encode_step(*settings)

            def step(params: Any, images: Any) -> tuple[tuple[Any, ...], Any]:
                codes, finite = encode(params, images)
                if dtype in ("float16", "bfloat16"):
                    finite &= steps.fits_in(dtype, codes)
                return (codes.astype(dtype),), finite

            self._steps[platform, is_clip] = Step(step, params)
        return self._steps[platform, is_clip]

    def batch_size(self, item: ItemType, device: Any, reserved_bytes: int) -> int:
        precision = self.tokenizer.precision
        return self._batch_size or default_batch_size(
            self._architecture, item, precision, device, reserved_bytes, is_flat=self._is_flat
        )

    def working_bytes(self, item: ItemType) -> int:
        return 4 * _live_values(self._architecture, item, self._is_flat) + _clip_bytes(item)

    @property
    def _architecture(self) -> Architecture:
        assert self.tokenizer.autoencoder is not None
        return self.tokenizer.autoencoder.architecture


def default_batch_size(
    architecture: Architecture,
    item: ItemType,
    precision: str,
    device: Any,
    reserved_bytes: int = 0,
    *,
    is_flat: bool = False,
) -> int:
    """Stills, or a causal model's clips, in one step on a `jax.Device` with `reserved_bytes` taken."""
    from jaxenc.models.backend import device_memory

    values, is_clip = _live_values(architecture, item, is_flat), _is_clip(item)
    if device.platform == "cpu":
        # Items go one at a time. A batch only spreads the cost of a call, and the last one's
        # padding is wasted, so it is kept to about a second.
        return 1 if is_clip else max(1, min(8, 3 * 2**23 // values))
    # A TPU lays the batch along the 8 rows of its registers, so that fewer stills waste them. Its
    # estimate for f16 is least at 32.
    wanted = min(256, max(8 if device.platform == "tpu" and not is_clip else 1, 3 * 2**28 // values))
    # As much again as the live values is left for all else, and three batches of pixels may be in flight.
    # A GPU's `balanced` holds a layer's input and its result twice.
    width = 2 if precision == "fast" else 6 if (precision, device.platform) == ("balanced", "gpu") else 4
    # A flat picture's tiles have edges and padding, which may come to half of it.
    each = (3 if is_flat else 2) * values * width + 3 * _clip_bytes(item)
    fitting = ((device_memory(device) or 8 << 30) - reserved_bytes) // each
    return 1 << max(1, min(wanted, fitting)).bit_length() - 1


def _is_clip(item: ItemType) -> bool:
    """A clip's item is `[T, H, W, 3]`, and a still's `[H, W, 3]`. Flat ones have the same axes."""
    return len(item.shape) == 4


def _clip_bytes(item: ItemType) -> int:
    return math.prod(item.shape) if _is_clip(item) else 0


def _live_values(architecture: Architecture, item: ItemType, is_flat: bool) -> int:
    height, width = (1, flat.capacity_of(item.shape)) if is_flat else item.shape[-3:-1]
    return architecture.live_values(height, width, clip=_is_clip(item))


def _stored_form(
    tokenizer: Tokenizer, store_dtype: str | None, frames: int, capacities: Mapping[Any, int]
) -> _FrameByFrame:
    """Codes are stored in the smallest unsigned type that holds them."""
    if tokenizer.autoencoder is None:
        return _FrameByFrame("pixels", "uint8", 1, 3, capacities)
    if tokenizer.codebook_size is None:
        dtype, channels = store_dtype or "float32", 2 * tokenizer.autoencoder.architecture.embed_dim
    else:
        bits = next(bits for bits in (8, 16, 32) if tokenizer.codebook_size <= 2**bits)
        dtype, channels = f"uint{bits}", 0
    form = (tokenizer.role, dtype, tokenizer.stride, channels, capacities)
    return WholeClips(*form, tokenizer.time_stride, frames) if tokenizer.causal else _FrameByFrame(*form)


def _summary(tokenizer: Tokenizer, sizes: Sequence[tuple[int, int]]) -> str:
    at = f"{sizes[0][0]}x{sizes[0][1]}" if len(sizes) == 1 else f"{len(sizes)} sizes"
    summary = f"Model {tokenizer.name} at {at}"
    if tokenizer.has_weights:
        summary += f", pixel range {tokenizer.pixel_range}, {tokenizer.precision} precision"
    if tokenizer.guesses:
        summary += f" (guessed: {'; '.join(tokenizer.guesses)})"
    if tokenizer.statistics:
        rows, columns = (side * tokenizer.stride for side in tokenizer.statistics.patch)
        if any(height % rows or width % columns for height, width in sizes):
            summary += (
                f" (its trainers pack latents into patches, and need multiples of {rows}x{columns} pixels)"
            )
    return summary
