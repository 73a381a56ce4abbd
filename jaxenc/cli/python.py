"""`jaxenc.encode`: the command as a function, with its flags as keywords."""

import functools
import hashlib
import os
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxenc.cli import display, flags
from jaxenc.dataset.reader import Dataset, open_dataset
from jaxenc.errors import CallerError, OtherJob, RequestError, UnitError
from jaxenc.format.manifest import PROGRESS
from jaxenc.job import receipts
from jaxenc.job.request import CallerCode
from jaxenc.job.runner import run_job
from jaxenc.job.settings import EncodeSettings
from jaxenc.sources.memory import Rows
from jaxenc.storage.store import Store

_PLAIN = (str, bytes, int, float, bool, type(None))


def encode(
    input: Any,
    output: str | os.PathLike[str],
    *,
    transform: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None = None,
    features: Mapping[str, Callable[[Any], Any]] | None = None,
    version: str | None = None,
    **options: Any,
) -> Dataset:
    """Encodes a dataset as `jaxenc encode` does, and opens it. Call it again to resume.

    Args:
        input: What `--input` takes, or a list of such; or a sequence of dicts (a list, a Hugging Face
            dataset, a grain source) whose pictures are PIL images, uint8 arrays, bytes or paths.
        transform: Maps a sample's dict, with its pictures decoded and not yet cut, to another, or to None
            to filter it. It runs on several threads at once.
        features: By field name, a JAX function of the uint8 batch `[n, H, W, 3]` that gives `[n, ...]`.
            A `jax.tree_util.Partial` carries its weights.
        version: Stands for your code and your rows in the job's fingerprint. Change it when they change.
        options: Any flag of `jaxenc encode` by name, such as `model="tiny"` or `keep=["caption"]`.

    Returns:
        The dataset. One of several independent workers gets the shards that are finished so far.

    Raises:
        ValueError: The request is wrong, and nothing was written.
        RuntimeError: Your code raised, which is the `__cause__`; or work remains, and a call resumes it.
    """
    features = dict(features or {})
    for name, function in (*features.items(), *([("transform", transform)] if transform else ())):
        if not isinstance(name, str) or not name or not callable(function):
            raise RequestError(f"transform and features take functions, and {name!r} is {function!r:.60}")
    paths = [input] if isinstance(input, str | os.PathLike) else input
    is_paths = isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths)
    if is_paths and not paths:
        raise RequestError("the input is empty")
    version = None if version is None else str(version)
    options |= {"input": paths if is_paths else "rows", "output": output}
    if not is_paths or transform:
        # A new process would import the caller's script again, and be sent a copy of all its rows.
        if options.get("loader_workers"):
            raise RequestError(
                "rows in memory and a transform stay in this process: loader_workers must be 0"
            )
        options["loader_workers"] = 0
    options.setdefault("loader_workers", 0)
    settings = flags.parse(EncodeSettings, "encode", list(_arguments(options)))
    if transform and settings.encoding.geometry.reduced_decode:
        raise RequestError(
            "a transform sees each picture at its full size, so it can't go with reduced_decode"
        )
    code = CallerCode(
        rows=None if is_paths else Rows.of(input, version),
        transform=transform,
        features=features,
        identity=_identity(transform, features, version),
    )
    return _run(settings, code, is_guessed=version is None and bool(transform or features))


def _run(settings: EncodeSettings, code: CallerCode, *, is_guessed: bool) -> Dataset:
    store, shown = Store(settings.output), display.Display()
    try:
        was_empty = not store.names()
        if is_guessed and (store.names(receipts.RECEIPTS) or (settings.reuse and code.features)):
            shown.log(
                "warning: without version=, your code is taken to be the same if its functions and their "
                "constants are. A change in the arrays, files or libraries that they use isn't noticed."
            )
        outcome = run_job(settings, shown, code)
    except CallerError:
        is_alone = settings.hosts.worker_count is None and not settings.hosts.joins
        if was_empty and is_alone and store.names() == [PROGRESS]:  # So that the mended code can start here.
            store.remove(PROGRESS, folder=True)
        raise
    except OtherJob as error:
        advice = f"With a new output, reuse={settings.output!r} computes only what has changed"
        raise RequestError(f"{error}. {advice}") from None
    except UnitError as error:
        raise RuntimeError(f"{error}. Call encode again to resume.") from error
    finally:
        shown.close()
    lines = display.summary(outcome, settings.output)
    if outcome.remaining:
        failures = [f"{failure.input} failed: {failure.reason}" for failure in outcome.meter.failures[:3]]
        raise RuntimeError("\n".join([*failures, *lines]))
    for line in lines:
        display.say(line)
    return open_dataset(settings.output, allow_unfinished=not outcome.complete)


def _arguments(options: Mapping[str, Any]) -> Iterator[str]:
    """The command line that means the same, so that one parser checks both."""
    for name, value in options.items():
        if name == "resolution" and isinstance(value, Sequence) and not isinstance(value, str):
            value = [value]
        if isinstance(value, Mapping):
            value = [f"{old}={new}" for old, new in value.items()]
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, list | tuple):
                item = "x".join(map(str, item))
            if item is not None:
                yield f"--{name}={os.fspath(item) if isinstance(item, os.PathLike) else item}"


def _identity(transform: Any, features: Mapping[str, Any], version: str | None) -> dict[str, Any]:
    identity: dict[str, Any] = {} if version is None else {"version": version}
    if transform:
        identity["transform"] = "given"
    if version is None and (transform or features):
        facts = [_facts(function) for function in (transform, *features.values())]
        identity["version"] = f"code {hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"
    return identity


def _facts(value: Any, depth: int = 0) -> Any:
    """What can be told of a function without running it, the same in every process."""
    if isinstance(value, _PLAIN):
        return value
    if depth > 8:
        return None
    inner = functools.partial(_facts, depth=depth + 1)
    if isinstance(value, tuple | list):
        return list(map(inner, value))
    if isinstance(value, dict):
        return inner([(str(name), value[name]) for name in sorted(value, key=str)])
    if isinstance(value, set | frozenset):
        return sorted(map(repr, map(inner, value)))
    if isinstance(value, functools.partial):
        return [inner(value.func), inner(value.args), inner(value.keywords)]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, inner(value.co_consts)]
    if isinstance(value, types.FunctionType):
        # Lists and the like that it closes over are left out: they are often logs that it adds to.
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        seen = [*(cell.cell_contents for cell in value.__closure__ or ()), *named]
        constants = [one for one in seen if isinstance(one, (*_PLAIN, tuple, frozenset, types.FunctionType))]
        return inner([value.__code__, value.__defaults__, value.__kwdefaults__, constants])
    called = (
        getattr(value, "__wrapped__", None) or getattr(value, "__func__", None) or getattr(value, "fun", None)
    )
    if called:
        return inner([called, getattr(value, "__self__", None)])
    state = {name: one for name, one in getattr(value, "__dict__", {}).items() if isinstance(one, _PLAIN)}
    return [type(value).__qualname__, inner(state)]
