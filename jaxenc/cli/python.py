"""`jaxenc.encode`: the command as a function, with its flags as keywords."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxenc.change.commands import run_encode
from jaxenc.cli import config, display, flags
from jaxenc.dataset.reader import Dataset, open_dataset
from jaxenc.errors import CallerError, OtherJob, RequestError, UnitError
from jaxenc.format.manifest import MANIFEST, PROGRESS
from jaxenc.job import receipts
from jaxenc.job.encode import CallerCode
from jaxenc.job.settings import EncodeSettings
from jaxenc.sources.memory import Rows
from jaxenc.storage.store import Store

_UNVERSIONED = "unversioned"


def encode(
    input: Any,
    output: str | os.PathLike[str],
    *,
    transform: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None = None,
    features: Mapping[str, Callable[[Any], Any]] | None = None,
    host_features: Mapping[str, Callable[[Any], Any]] | None = None,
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
        host_features: The same, for a function that takes the batch as NumPy and may call PyTorch. It runs
            in one thread beside the devices' steps, and is first tried on black pictures of each size.
        version: Stands for your code and your rows in the job's fingerprint. Change it when they change.
            A job with a transform or features needs it to resume.
        options: Any flag of `jaxenc encode` by name, such as `model="tiny"` or `keep=["caption"]`.

    Returns:
        The dataset. One of several independent workers gets the shards that are finished so far.

    Raises:
        ValueError: The request is wrong, and nothing was written.
        RuntimeError: Your code raised, which is the `__cause__`; or work remains, and a call resumes it.
    """
    features, host_features = dict(features or {}), dict(host_features or {})
    if both := features.keys() & host_features.keys():
        raise RequestError(f"features and host_features both have {min(both)!r}; give each its own name")
    every = features | host_features
    for name, function in (*every.items(), *([("transform", transform)] if transform else ())):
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
    identity = {"transform": "given"} if transform else {}
    if version is not None or transform or every:
        identity["version"] = _UNVERSIONED if version is None else version
    if version is None and (transform or every):
        _require_a_fresh_start(settings, has_features=bool(every))
    code = CallerCode(
        rows=None if is_paths else Rows.of(input, version),
        transform=transform,
        features=features,
        host_features=host_features,
        identity=identity,
    )
    return _run(settings, code)


def _require_a_fresh_start(settings: EncodeSettings, *, has_features: bool) -> None:
    """Nothing can tell whether a function, with the arrays and files that it uses, is the same as before."""
    store = Store(settings.output)
    names = store.names()
    if MANIFEST in names or (PROGRESS in names and (len(names) > 1 or store.names(receipts.RECEIPTS))):
        earlier = f"{settings.output} holds records already"
    elif settings.reuse and has_features:
        earlier = "reuse would copy features"
    elif (settings.hosts.worker_count or 1) > 1:
        earlier = "other workers share the output"
    else:
        return
    raise RequestError(
        f"{earlier}, and only version= can say that the same code made them. Give the version that they "
        f"were made with, which is {_UNVERSIONED!r} if there was none; or start anew in another output"
    )


def _run(settings: EncodeSettings, code: CallerCode) -> Dataset:
    store, shown = Store(settings.output), display.Display()
    try:
        was_empty = not store.names()
        outcome = run_encode(settings, shown, code)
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
        if isinstance(value, str) or not isinstance(value, Iterable):
            value = [value]
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
        if not items:
            yield from config.empty_list(name)
        for item in items:
            if isinstance(item, list | tuple):
                item = "x".join(map(str, item))
            if item is not None:
                yield f"--{name}={os.fspath(item) if isinstance(item, os.PathLike) else item}"
