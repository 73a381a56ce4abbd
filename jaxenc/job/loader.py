"""Units to chunks of prepared samples, in threads or in grain's worker processes.

Each lane takes whole units in turn, so a unit's chunks keep their order however the lanes interleave.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import pickle
import queue
import signal
import threading
from collections.abc import Generator, Iterator
from multiprocessing import resource_tracker
from typing import Any

import grain
import numpy as np

from jaxenc.job.lane import Chunk, Ending, Lane

_IDLE_SECONDS = 1.0
_FREEING_THREADS = 4


class _Chunks(grain.IterDataset):
    """A lane as grain sends it between processes: arrays alone, which travel through shared memory."""

    def __init__(self, lane: Lane) -> None:
        super().__init__()
        self._lane = lane

    def __iter__(self) -> grain.DatasetIterator:
        return _ChunkIterator(self._lane)


class _ChunkIterator(grain.DatasetIterator):
    def __init__(self, lane: Lane) -> None:
        super().__init__()
        self._chunks = lane.chunks()

    def __next__(self) -> tuple[np.ndarray | None, np.ndarray]:
        chunk = next(self._chunks)
        # A worker killed while it writes many bytes to its queue would hang the parent.
        return chunk.frames, np.frombuffer(pickle.dumps(chunk._replace(frames=None)), np.uint8)

    def get_state(self) -> dict[str, Any]:
        return {}  # Receipts record progress, so that a job can resume with any number of lanes.

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError("a job resumes from its receipts")


def _follow_parent(*_: int) -> None:
    """Ends this worker when its parent goes, even by SIGKILL."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _from_process(lane: Lane) -> Generator[Chunk, None, None]:
    """If the worker dies, as by a crash in a decoder, its unit fails and a new one takes the rest."""
    # The parent decides when to stop. Workers inherit this mask, and so are deaf from their very start.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    options = grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=2)
    units = list(lane.units)
    while units:
        rest = _Chunks(dataclasses.replace(lane, units=list(units)))
        with contextlib.closing(iter(rest.mp_prefetch(options, worker_init_fn=_follow_parent))) as packed:
            try:
                for frames, pickled in packed:
                    chunk = pickle.loads(pickled)._replace(frames=frames)
                    if chunk.ending:
                        units.pop(0)
                    yield chunk
            except RuntimeError as error:
                if units:
                    index, unit = units.pop(0)
                    failure = f"its loader process died ({str(error).partition('. ')[0]})"
                    yield Chunk(index, ending=Ending(lane.inputs[unit.input].name, failure=failure))


class Loader:
    """Loads ahead from the moment it is made."""

    def __init__(self, lane: Lane, workers: int) -> None:
        self._closed = threading.Event()
        lanes = [lane.part(i, workers) for i in range(min(workers, len(lane.units)))]
        if lanes:
            # It cleans up after killed workers, and needn't say so.
            filters = [os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker"]
            os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))
            resource_tracker.ensure_running()
            # Freeing a chunk takes longer than packing it, so that is left to other threads.
            grain.multiprocessing.SharedMemoryArray.enable_async_del(_FREEING_THREADS, 4 * _FREEING_THREADS)
        streams = [_from_process(part) for part in lanes] or [lane.chunks()]
        self._queue: queue.Queue[Chunk | BaseException | None] = queue.Queue(4 + len(streams))
        self._running = len(streams)
        for stream in streams:
            threading.Thread(target=self._feed, args=[stream], daemon=True, name="jaxenc-lane").start()

    def _feed(self, chunks: Generator[Chunk, None, None]) -> None:
        try:
            with contextlib.closing(chunks):
                for chunk in chunks:
                    if not self._put(chunk):
                        return
            self._put(None)
        except BaseException as error:
            self._put(error)

    def _put(self, item: Chunk | BaseException | None) -> bool:
        while not self._closed.is_set():
            with contextlib.suppress(queue.Full):
                self._queue.put(item, timeout=0.2)
                return True
        return False

    def __iter__(self) -> Iterator[Chunk | None]:
        """Yields None whenever nothing has come for a second."""
        while self._running and not self._closed.is_set():
            try:
                item = self._queue.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                yield None
                continue
            if isinstance(item, BaseException):
                raise item
            if item is None:
                self._running -= 1
            else:
                yield item

    def close(self) -> None:
        self._closed.set()
        if self._running:  # A worker may be waiting on a slow input; grain would wait with it.
            for child in multiprocessing.active_children():
                if child.name.startswith("grain-process-prefetch"):
                    child.kill()
