"""Runs the encoders that compute on the host in a thread, while the devices go on with later chunks."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

from jaxenc import threads
from jaxenc.models.encoders.protocol import Encoder
from jaxenc.pipeline.batching import Encoded, Result

_WAITING_CHUNKS = 4


def with_host_steps(chunks: Iterable[Encoded], encoders: Sequence[Encoder]) -> Iterator[Encoded]:
    """The batcher passes such an encoder's items on as its results, and here they become the real ones.

    A batch never spans two chunks, so a resumed job makes the same batches.
    """
    if not any(encoder.on_host for encoder in encoders):
        yield from chunks
        return

    def computed(encoded: Encoded) -> Encoded:
        for key, result in encoded.results.items():
            if compute := encoders[key.encoder].on_host:
                values, finite = compute(result.outputs[0])
                encoded.results[key] = Result([values], finite)
        return encoded

    thread, waiting = threads.pool("features", 1), collections.deque[Future[Encoded]]()
    try:
        for encoded in chunks:
            waiting.append(thread.submit(computed, encoded))
            most = 0 if encoded.chunk.end else _WAITING_CHUNKS  # A finished unit mustn't wait for more input.
            del encoded
            while len(waiting) > most or (waiting and waiting[0].done()):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
