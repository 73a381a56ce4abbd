"""The hosts of one job under `jax.distributed`. They talk through its key-value store."""

import base64
import contextlib
import json
import time
import zlib
from collections.abc import Iterator
from typing import Any

from jaxenc.errors import RequestError, UnitError, describe
from jaxenc.job import devices, signals
from jaxenc.job.settings import Hosts
from jaxenc.pipeline.batching import Lockstep

_LEAVING_SECONDS = 30
_STEP_POLL_SECONDS = 0.02


class Cluster(Lockstep):
    """A host on its own. It contacts nothing."""

    index, count = 0, 1

    def broadcast(self, name: str, value: Any) -> Any:
        """Process 0's value, which must be plain JSON. The others wait for it as long as it takes."""
        return value

    def gather(self, name: str, value: Any) -> list[Any]:
        """At process 0, every host's value. The others don't wait."""
        return [value]

    def trouble(self) -> Exception | None:
        """Why another host has given up, if one has."""
        return None

    def give_up(self, error: BaseException) -> None:
        """Has the other hosts stop too."""


class _Joined(Cluster):
    def __init__(self, client: Any, index: int, count: int) -> None:
        self._client, self.index, self.count = client, index, count
        self._is_dry = False

    def _set(self, name: str, value: Any) -> None:
        with _in_touch():
            self._client.key_value_set(f"jaxenc/{name}", _packed(value), allow_overwrite=True)

    def _get(self, name: str) -> list[Any]:
        """A list of the value, or an empty one."""
        with _in_touch():
            return [_unpacked(self._client.key_value_try_get(f"jaxenc/{name}"))]
        return []

    def _wait(self, name: str) -> Any:
        pause = 0.02
        while not (found := self._get(name)):
            if trouble := self.trouble():
                raise trouble
            time.sleep(pause := min(2 * pause, 1.0))
        return found[0]

    def broadcast(self, name: str, value: Any) -> Any:
        if self.index == 0:
            self._set(name, value)
        return self._wait(name)

    def gather(self, name: str, value: Any) -> list[Any]:
        self._set(f"{name}/{self.index}", value)
        return [self._wait(f"{name}/{index}") for index in range(self.count if self.index == 0 else 0)]

    def propose(self, number: int, step: Any) -> Any:
        with _in_touch():
            self._client.key_value_set(f"jaxenc/steps/{number}", _packed(step), allow_overwrite=False)
            return step
        return self._wait(f"steps/{number}")

    def follow(self, number: int) -> Any:
        if not self._is_dry:
            self._set(f"dry/{self.index}", True)
            self._is_dry = True
        while not (found := self._get(f"steps/{number}")):
            with _in_touch():
                if len(self._client.key_value_dir_get("jaxenc/dry/")) == self.count:
                    # A host proposes before it runs dry, so this look is the last that can find a step.
                    return next(iter(self._get(f"steps/{number}")), None)
            if trouble := self.trouble():
                raise trouble
            time.sleep(_STEP_POLL_SECONDS)
        return found[0]

    def trouble(self) -> Exception | None:
        for index, is_request, reason in self._get("trouble"):
            return (RequestError if is_request else UnitError)(f"process {index}: {reason}")
        return None

    def give_up(self, error: BaseException) -> None:
        with contextlib.suppress(UnitError):
            if not self.trouble():
                reason = "it was told to stop" if isinstance(error, KeyboardInterrupt) else describe(error)
                self._set("trouble", [self.index, isinstance(error, RequestError), reason])

    def leave(self) -> None:
        """All leave together: JAX aborts the hosts that outlive process 0."""
        import jax

        with contextlib.suppress(RuntimeError):
            self._client.wait_at_barrier("jaxenc/leave", _LEAVING_SECONDS * 1000)
            jax.distributed.shutdown()


def _packed(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def _unpacked(packed: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(packed)))


@contextlib.contextmanager
def _in_touch() -> Iterator[None]:
    """A key that isn't there yet, or that another host has set, is no error."""
    try:
        yield
    except RuntimeError as error:
        if "NOT_FOUND" not in str(error) and "ALREADY_EXISTS" not in str(error):
            raise UnitError(f"lost touch with process 0: {describe(error)[:200]}") from None


def distributed_state() -> tuple[Any, int, int]:
    """The key-value store's client, this process's id, and the count. JAX has no public handle on them."""
    from jax._src.distributed import global_state

    return global_state.client, global_state.process_id, global_state.num_processes


@contextlib.contextmanager
def join(hosts: Hosts) -> Iterator[Cluster]:
    """Must be entered before JAX starts a backend."""
    if not hosts.joins:
        yield Cluster()
        return
    import jax

    address = hosts.coordinator_address
    on_loopback = address is not None and address.startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            coordinator_address=address,
            num_processes=hosts.process_count,
            process_id=hosts.process_id,
            local_device_ids=devices.local_gpu_ids() if hosts.distributed else None,
            cluster_detection_method=None if hosts.distributed else "deactivate",
            coordinator_bind_address=address if on_loopback else None,
        )
    except ValueError as error:
        raise RequestError(
            f"--distributed found no cluster ({error}); "
            "give --coordinator_address, --process_count and --process_id"
        ) from None
    signals.interrupt_on_stop()  # `initialize` takes SIGTERM for itself.
    cluster = _Joined(*distributed_state())
    try:
        jax.local_devices()  # Starting a backend needs every host, so do it before any can fail.
        yield cluster
    except BaseException as error:
        cluster.give_up(error)
        raise
    finally:
        cluster.leave()
