"""The `Encoder` protocol: all that a job knows of a model. Importing this module doesn't import JAX."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxenc.format.notes import Note
from jaxenc.format.specs import Spec


class Picture(NamedTuple):
    """A still or a clip, decoded and cut."""

    name: str
    """`image` or `video`; or, where samples have several pictures, its own name."""
    views: Sequence[Sequence[np.ndarray]]
    """The frames of each view, uint8 `[H, W, 3]`. A still has one frame."""
    has_view_axis: bool
    is_clip: bool
    is_reference: bool = False
    """Whether it has a size of its own, and needn't line up with the others."""
    is_main: bool = True
    """Whether what is derived from it goes without its name, as for a sample's only picture."""


class CutSample(NamedTuple):
    """What an encoder is shown of a sample."""

    pictures: Sequence[Picture]
    field: Callable[[str], Any]
    """A field's value by name, kept or not. None if it is absent."""
    notes: list[Note]
    """An encoder may add to them."""


class Task(NamedTuple):
    """Work for an encoder's step, and the fields of the record that its results become."""

    items: Sequence[np.ndarray]
    """All of one shape and dtype. Items that are alike in both share batches, across samples."""
    outputs: tuple[tuple[str, Spec], ...]
    """For each array that the step returns, a field. It holds the items' results end to end. Each is cut
    off at its share of the spec's size, which is how trailing padding is dropped."""
    images: int | None = None
    """The stills and frames that the items hold, less padding, where that isn't one an item."""


class ItemType(NamedTuple):
    """A step is compiled once for each."""

    shape: tuple[int, ...]
    dtype: str


class Step(NamedTuple):
    function: Callable[[Any, Any], tuple[tuple[Any, ...], Any]]
    """`function(params, items[n, ...]) -> (outputs, finite)`, pure. Each output is `[n, ...]` in its stored
    dtype, and `finite[n]` is False for an item with a NaN or an infinity, before or after that cast."""
    params: Any
    """An array that several steps return, as the same object, is put on the devices once."""


class Encoder(Protocol):
    name: str
    """For messages."""
    summary: str
    """A line for the log, such as `Model tiny at 256x256, pixel range signed, exact precision`."""
    identity: Mapping[str, Any]
    """All about it that decides the output, as plain JSON by flag name. It goes into the fingerprint."""
    description: Mapping[str, Any]
    """Entries for the manifest, such as `model`."""
    prepare: Callable[[CutSample], Sequence[Task]]
    """Runs in the loader: it is picklable, and has no weights and no JAX. It may raise SampleError."""
    expected_items: Sequence[ItemType]
    """Those that are sure to occur, so that they can be compiled while the loader starts."""
    constants: Sequence[Task]
    """Computed once for the dataset, and stored beside the shards."""
    reads_pictures: bool
    """If not, its items come from a sample's fields alone, and cutting has no say in them."""
    items_repeat: bool
    """Whether equal items are common, as captions are, and worth computing only once."""
    runs_on_device: bool
    """If not, its items are stored as they are, and the members below are never used."""
    weight_bytes: int
    """On one device."""
    overflow_reason: str
    """Why a sample is skipped when its results aren't finite, with the remedy."""
    on_host: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    """For one that doesn't run on a device: `items[n, ...] -> (output, finite)`, stored in their place."""

    def fit_to(self, devices: Sequence[Any]) -> None:
        """Lays out the weights for a host with these devices. By default each device holds them all."""
        return

    def step(self, item: ItemType, platform: str) -> Step:
        """`platform` is `cpu`, `gpu` or `tpu`."""

    def batch_size(self, item: ItemType, device: Any, reserved_bytes: int) -> int:
        """Items for one `jax.Device` in a step. The job's other encoders keep `reserved_bytes` there."""

    def working_bytes(self, item: ItemType) -> int:
        """The memory that a CPU device needs for a step. Such devices share the host's."""
