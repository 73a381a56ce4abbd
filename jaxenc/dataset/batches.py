"""`training_batches`: the grain pipeline that a trainer wants from encoded datasets."""

import dataclasses
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import grain
import numpy as np
from numpy.typing import ArrayLike

from jaxenc.dataset.bucket_stream import BucketStream
from jaxenc.dataset.collate import BatchForm, Collate
from jaxenc.dataset.fields import stored_name
from jaxenc.dataset.files import DatasetFiles
from jaxenc.dataset.mixture import Mixture, checked_weights, require_alike
from jaxenc.dataset.reader import Dataset, Records, open_dataset
from jaxenc.dataset.stream import FOREVER, PlainStream, Split, Stream
from jaxenc.errors import RequestError
from jaxenc.format.specs import PICTURE_ROLES, specs_of
from jaxenc.wording import counted

DatasetOrPath = Dataset | str | os.PathLike[str]


def training_batches(
    dataset: DatasetOrPath | Sequence[DatasetOrPath],
    batch_size: int,
    *,
    weights: Sequence[float] | None = None,
    fields: Sequence[str] | None = None,
    seed: int = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    drop_remainder: bool = True,
    host_index: int | None = None,
    host_count: int | None = None,
    flat: bool = False,
    lengths: Mapping[str, int] | None = None,
    clip_start: Literal["first", "random"] | None = None,
    scale: ArrayLike | Literal["dataset"] | None = None,
    shift: ArrayLike | None = None,
    caption_dropout: float = 0.0,
) -> grain.IterDataset:
    """Batches of `batch_size` records for this host, as dicts of NumPy arrays.

    A batch is from one dataset and one bucket, the same on every host at each step. Codes are widened to
    int32. Where records have several views, one is drawn for all of a record's fields. Of several
    captions, one is drawn with its embeddings. `NAME_moments` are
    sampled and normalised into `NAME_latents`. Text embeddings are padded as their model's pipeline pads
    them. Any other field whose length varies, or that some records lack, is padded with zeros, and
    `NAME_mask` is True where it is real. Text, JSON and bytes come as object arrays, and bfloat16
    as float32.

    A batch depends on the arguments and its number alone, so an iterator's state is that number; save it
    with `grain.checkpoint.CheckpointSave`.

    Args:
        dataset: One, or a list of several that were made with the same tokenizer.
        weights: Each dataset's share of the batches. By default an epoch has every record once.
        fields: The fields to load. By default all.
        epochs: None repeats for ever. With `weights`, it ends when one dataset would begin an epoch more.
        drop_remainder: Gives every host the same number of whole batches, as collectives need. With buckets
            or several datasets, an epoch then leaves out `count % (batch_size * host_count)` records of each
            bucket, and the next epoch others. A bucket with fewer records fills one batch with repeats.
            If False, a bucket's last batch is short, and may be empty.
        host_index: With `host_count`, which share of each epoch to take. By default JAX's process, or
            the rank that `torchrun` or `torch.distributed` gives.
        flat: Codes as `[h * w]` rather than `[h, w]`.
        lengths: By field, the length of the first axis that varies, or else of the first. A longer array
            gives its start, and a longer clip see `clip_start`. By default the dataset's longest.
        clip_start: Where the frames of a clip that `lengths` cuts begin. By default `random`, but `first`
            for a causal model such as Wan, whose later latent frames are no clip on their own.
        scale: With `shift`, replaces the model's own normalisation by `(z - shift) * scale`. `"dataset"`
            gives each channel mean 0 and variance 1, by the dataset's `latent_statistics()`.
        caption_dropout: The probability that a record gets the empty caption's embeddings, for
            classifier-free guidance. `caption_dropped` says which did.
    """
    datasets = _opened(dataset)
    split = _split(batch_size, host_index, host_count, drop_remainder)
    if epochs is not None and epochs < 0:
        raise RequestError(f"epochs={epochs}: it must be at least 0")
    if clip_start not in (None, "first", "random"):
        raise RequestError(f"clip_start={clip_start!r}: choose 'first' or 'random'")
    if not 0 <= caption_dropout <= 1:
        raise RequestError(f"caption_dropout={caption_dropout}: a probability is from 0 to 1")
    if weights is not None:
        weights = checked_weights(weights, len(datasets))
    if isinstance(scale, str) and scale.isalpha():
        scale, shift = _own_normalization(datasets, scale, shift)
    form = BatchForm(
        fields=[fields] if isinstance(fields, str) else fields,
        flat=flat,
        lengths=lengths or {},
        scale=None if scale is None else np.asarray(scale, np.float32),
        shift=None if shift is None else np.asarray(shift, np.float32),
        clip_start=clip_start,
        caption_dropout=caption_dropout,
    )
    collates = [Collate(one.files, _form_for(one, datasets, form)) for one in datasets]
    require_alike(collates)
    streams: list[Stream]
    if len(datasets) == 1 and not datasets[0].manifest.get("buckets"):
        stream = PlainStream(datasets[0].files, split, int(seed) if shuffle else None, epochs)
        streams, mixture, count = [stream], None, _batch_count(datasets[0].files, stream, split)
    else:
        streams = [
            BucketStream(one.files, split, (int(seed), number) if shuffle else None)
            for number, one in enumerate(datasets)
        ]
        counts = [stream.batches_an_epoch for stream in streams]
        mixture = Mixture(counts, weights, (int(seed), "datasets") if shuffle else None)
        count = FOREVER if epochs is None else mixture.length(epochs)
    batch = _Batches(streams, collates, mixture, (int(seed) % 2**64, split.host_index))
    # One thread: parsing holds the GIL, and a remote window must be read in order.
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return grain.MapDataset.range(count).map(batch).to_iter_dataset(options)


@dataclasses.dataclass(frozen=True)
class _Batches:
    streams: list[Stream]
    collates: list[Collate]
    mixture: Mixture | None
    seed: tuple[int, int]

    def __call__(self, step: int) -> dict[str, np.ndarray]:
        dataset, number = self.mixture.at(int(step)) if self.mixture else (0, int(step))
        size, records = self.streams[dataset].read(number)
        return self.collates[dataset](records, size, np.random.default_rng([*self.seed, step]))


def _opened(given: Any) -> list[Dataset]:
    listed = given if isinstance(given, list | tuple) else [given]
    if not listed:
        raise RequestError("the list of datasets is empty")
    datasets = []
    for one in listed:
        if not isinstance(one, Dataset | str | os.PathLike):
            found = "a slice of one" if isinstance(one, Records) else f"a {type(one).__name__}"
            raise RequestError(f"training_batches takes whole datasets or their paths, not {found}")
        datasets.append(one if isinstance(one, Dataset) else open_dataset(one))
        if not len(datasets[-1]):
            raise RequestError(f"the dataset holds no records: {datasets[-1].files.store.url}")
    return datasets


def _own_normalization(
    datasets: list[Dataset], scale: str, shift: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    if scale != "dataset":
        raise RequestError(f"scale={scale!r}: give a number, one for each channel, or 'dataset'")
    if shift is not None:
        raise RequestError("scale='dataset' also sets the shift, so leave out shift=")
    if len(datasets) > 1:
        raise RequestError(
            "scale='dataset' takes one dataset, since several must share a normalisation. "
            "Take one's latent_statistics(), and pass shift=mean and scale=1 / std"
        )
    statistics = datasets[0].latent_statistics()
    return 1 / statistics.std, statistics.mean


def _split(batch_size: int, host_index: int | None, host_count: int | None, drop_remainder: bool) -> Split:
    if (host_index is None) != (host_count is None):
        raise RequestError("give both host_index and host_count, or neither")
    if host_index is None or host_count is None:
        host_index, host_count = _this_host()
    if batch_size < 1 or not 0 <= host_index < host_count:
        raise RequestError("batch_size must be positive, and 0 <= host_index < host_count")
    return Split(int(batch_size), int(host_index), int(host_count), drop_remainder)


def _this_host() -> tuple[int, int]:
    """Asking JAX starts its backend, which by default takes most of a GPU's memory from a PyTorch program."""
    import jax

    if not jax.distributed.is_initialized():
        torch = sys.modules.get("torch")
        if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        if (count := os.environ.get("WORLD_SIZE", "")) not in ("", "1"):  # Before a process group exists.
            if not (count.isdecimal() and (rank := os.environ.get("RANK", "")).isdecimal()):
                raise RequestError(
                    f"WORLD_SIZE is {count}, so set RANK too, or pass host_index and host_count"
                )
            return int(rank), int(count)
        if torch and not importlib.util.find_spec("libtpu"):
            return 0, 1
    return jax.process_index(), jax.process_count()


def _form_for(dataset: Dataset, datasets: list[Dataset], form: BatchForm) -> BatchForm:
    """Without the lengths of other datasets' fields, or their pictures if this one has some of its own."""

    def is_elsewhere(name: str) -> bool:
        here = stored_name(name, dataset.manifest)
        return not here and any(stored_name(name, other.manifest) for other in datasets)

    def is_picture(name: str, within: Dataset) -> bool:
        spec = specs_of(within.manifest).get(stored_name(name, within.manifest) or "")
        return spec is not None and spec.role in PICTURE_ROLES

    fields = None if form.fields is None else list(form.fields)
    if fields and any(is_picture(name, dataset) for name in fields):
        fields = [n for n in fields if not (is_elsewhere(n) and any(is_picture(n, d) for d in datasets))]
    lengths = {name: length for name, length in form.lengths.items() if not is_elsewhere(name)}
    return dataclasses.replace(form, fields=fields, lengths=lengths)


def _batch_count(files: DatasetFiles, stream: PlainStream, split: Split) -> int:
    records, size = stream.records, split.batch_size
    if not stream.records_an_epoch and (split.drop_remainder or records):
        raise RequestError(
            f"the dataset has {counted(files.count, 'record')}: too few for {split.host_count} hosts"
        )
    if split.drop_remainder and 0 < records < size:
        raise RequestError(
            f"this host's {records} records don't fill a batch of {size}; pass drop_remainder=False"
        )
    return records // size if split.drop_remainder else -(-records // size)
