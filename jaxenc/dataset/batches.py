"""`training_batches`: the grain pipeline that a trainer wants from an encoded dataset."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

import grain
import numpy as np
from numpy.typing import ArrayLike

from jaxenc.dataset.collate import Collate
from jaxenc.dataset.order import Shuffle, Stream
from jaxenc.dataset.reader import Dataset, open_dataset
from jaxenc.errors import RequestError

_FOREVER = 2**62


def training_batches(
    dataset: Dataset | str | os.PathLike[str],
    batch_size: int,
    *,
    fields: Sequence[str] | None = None,
    seed: int = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    drop_remainder: bool = True,
    host_index: int | None = None,
    host_count: int | None = None,
    flat: bool = False,
    lengths: Mapping[str, int] | None = None,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
) -> grain.IterDataset:
    """Batches of `batch_size` records for this host, as dicts of NumPy arrays.

    Codes are widened to int32. Where records have several views, one is drawn for all of a record's
    fields. `NAME_moments` are sampled into `NAME_latents`, which is `(z - shift) * scale`. A field whose
    length varies, or that some records lack, is padded with zeros, and `NAME_mask` is True where it is real.
    Text, JSON and bytes come as object arrays. A batch depends on the arguments and its number alone, so
    an iterator's state is that number; save it with `grain.checkpoint.CheckpointSave`.

    Args:
        fields: The fields to load. By default all.
        epochs: None repeats for ever.
        drop_remainder: Gives every host the same number of whole batches, as collectives need.
        host_index: With `host_count`, which share of each epoch to take. By default JAX's process.
        flat: Codes as `[h * w]` rather than `[h, w]`.
        lengths: By field, the length of the first axis that varies, or else of the first. A longer clip gives
            a random run of that many frames, and another array its start. By default the dataset's longest.
        scale: With `shift`, replaces the KL model's own.
    """
    dataset = dataset if isinstance(dataset, Dataset) else open_dataset(dataset)
    if (host_index is None) != (host_count is None):
        raise RequestError("give both host_index and host_count, or neither")
    if host_index is None or host_count is None:
        import jax

        host_index, host_count = jax.process_index(), jax.process_count()
    if batch_size < 1 or not 0 <= host_index < host_count or (epochs is not None and epochs < 0):
        raise RequestError("batch_size must be positive, epochs at least 0, and 0 <= host_index < host_count")
    start, stop = (len(dataset) * host // host_count for host in (host_index, host_index + 1))
    share = len(dataset) // host_count if drop_remainder else stop - start
    if not len(dataset):
        raise RequestError("the dataset holds no records")
    if not share and (drop_remainder or epochs is None):
        raise RequestError(f"{len(dataset)} records are too few for {host_count} hosts")
    total = _FOREVER if epochs is None else epochs * share
    count = total // batch_size if drop_remainder else -(-total // batch_size)
    if total and not count:
        raise RequestError(
            f"this host's {total} records don't fill a batch of {batch_size}; pass drop_remainder=False"
        )
    collate = Collate(dataset.manifest, fields, flat, lengths or {}, scale, shift)
    stream = Stream(dataset, Shuffle(dataset, seed, start, stop) if shuffle else None, start, share, total)
    batch = _Batches(stream, collate, batch_size, (int(seed) % 2**64, host_index))
    # One thread: parsing holds the GIL, and a remote window must be read in order.
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return grain.MapDataset.range(count).map(batch).to_iter_dataset(options)


@dataclasses.dataclass(frozen=True)
class _Batches:
    stream: Stream
    collate: Collate
    size: int
    seed: tuple[int, int]

    def __call__(self, number: int) -> dict[str, np.ndarray]:
        records = self.stream.read(int(number) * self.size, self.size)
        return self.collate(records, np.random.default_rng([*self.seed, number]))
