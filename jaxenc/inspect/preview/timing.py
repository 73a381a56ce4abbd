"""Runs a job's own steps for `preview`, and times their compiling and their work."""

import collections
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.job.encode import EncodeRequest
from jaxenc.pipeline.chunks import StepKey

_LONG_STEP_SECONDS = 2
# JAX's names for what it reports. It counts a miss only when it stores the program.
_COMPILED = "/jax/core/compile/backend_compile_duration"
_STORED = "/jax/compilation_cache/cache_misses"
_SAVED = "/jax/compilation_cache/compile_time_saved_sec"


class Startup(NamedTuple):
    """The seconds that a job takes once, whatever its length."""

    here: float = 0.0
    """With JAX's compilation cache as `preview` leaves it."""
    cold: float = 0.0
    """With an empty one."""

    def plus(self, here: float, cold: float) -> "Startup":
        return Startup(self.here + here, self.cold + cold)


class TimedSteps:
    def __init__(self, request: EncodeRequest) -> None:
        self._encoders, self.on_cpu = request.encoders, False
        self._seconds: dict[StepKey, float] = {}
        """For one item, once the step is warm."""
        self._compiling: dict[StepKey, Startup] = {}
        self._devices: Any = None
        if request.uses_devices:
            import jax

            from jaxenc.pipeline.step import Devices

            self._devices, self.on_cpu = Devices(request.encoders), jax.default_backend() == "cpu"

    def run(self, key: StepKey, arrays: np.ndarray) -> np.ndarray:
        """The step's first output for each item."""
        encoder = self._encoders[key.encoder]
        if not encoder.runs_on_device:
            return arrays
        step, self._compiling[key] = timed_compiling(lambda: self._devices.step(key))

        def batch(number: int) -> np.ndarray:
            return arrays[np.arange(number * step.size, (number + 1) * step.size) % len(arrays)]

        started = time.perf_counter()
        results = [step.collect(step.submit(batch(0)))]
        least = 2 if time.perf_counter() - started > _LONG_STEP_SECONDS else 3
        batches = list(map(batch, range(1, max(least, math.ceil(len(arrays) / step.size)))))
        started = time.perf_counter()
        results += map(step.collect, list(map(step.submit, batches)))
        self._seconds[key] = (time.perf_counter() - started) / (len(batches) * step.size)
        if not all(np.all(result.finite) for result in results):
            raise RequestError(f"{encoder.name}: {encoder.overflow_reason}")
        return np.concatenate([result.outputs[0] for result in results])[: len(arrays)]

    def seconds_for(
        self, counts: collections.Counter[StepKey], examples: Mapping[StepKey, np.ndarray]
    ) -> tuple[float, Startup]:
        """For encoding so many items, and for compiling their steps.

        A step that wasn't run goes by its encoder's commonest, and by the size of its items.
        """
        total, compiling, commonest = 0.0, Startup(), dict[int, StepKey]()
        for key, count in counts.most_common():
            if self._encoders[key.encoder].runs_on_device:
                like = key if key in self._seconds else commonest.get(key.encoder, key)
                commonest.setdefault(key.encoder, key)
                if like not in self._seconds:
                    self.run(like, examples[like])
                total += count * self._seconds[like] * math.prod(key.item.shape) / math.prod(like.item.shape)
                here, cold = self._compiling[like]
                compiling = compiling.plus(here if like == key else cold, cold)
        return total, compiling


def timed_compiling(compile: Callable[[], Any]) -> tuple[Any, Startup]:
    """Its result, and what it will cost a job. A job traces a program again even if the cache holds it."""
    from jax import monitoring

    reported: dict[str, float] = collections.defaultdict(float)

    def listen(event: str, duration_secs: Any = 1, **_: Any) -> None:
        reported[event] += duration_secs

    monitoring.register_event_listener(listen)
    monitoring.register_event_duration_secs_listener(listen)
    started = time.perf_counter()
    try:
        result = compile()
    finally:
        monitoring.unregister_event_listener(listen)
        monitoring.unregister_event_duration_listener(listen)
    seconds = time.perf_counter() - started
    spared = reported[_COMPILED] if reported[_STORED] else 0
    return result, Startup(seconds - spared, seconds + max(0, reported[_SAVED]))
