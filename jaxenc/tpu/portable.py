"""Makes an `encode` request mean the same on the workers as here, or refuses it."""

import dataclasses
import glob
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from jaxenc.errors import RequestError
from jaxenc.job.settings import EncodeSettings, Encoding
from jaxenc.models.loading.checkpoints import locate
from jaxenc.models.loading.checkpoints.reader import read_first_config
from jaxenc.models.loading.files import all_shards
from jaxenc.models.loading.presets import BUILT_IN
from jaxenc.models.loading.resolve import find_files, is_downloaded
from jaxenc.models.text.settings import TextSettings
from jaxenc.storage import locations

_BUCKETS = ("gs", "gcs", "s3")
_SET_BY_THE_SLICE = ("worker_index", "worker_count", "coordinator_address", "process_count", "process_id")


class Portable(NamedTuple):
    flags: dict[str, Any]
    """Those given, with local files renamed to their places on a worker."""
    files: dict[str, Path]
    """The local file for each of those places."""
    environment: dict[str, str]
    """Secrets that the job needs."""


def make_portable(settings: EncodeSettings, given: dict[str, Any]) -> Portable:
    """`given` are the flags that `settings` was built from."""
    for name in given:
        if name in _SET_BY_THE_SLICE or (name == "distributed" and not given[name]):
            raise RequestError(f"--{name}: the workers of a slice find each other, so leave it out")
    _require_shared(settings)
    encoding, flags, files = settings.encoding, dict(given), {}

    def shipped(flag: str, value: str, folder: str) -> str:
        """The value that names the same file on a worker."""
        path = locations.normalise(value)
        if locations.scheme(path):
            return value
        if not os.path.isfile(path):
            if not os.path.lexists(path) and not glob.glob(path):
                raise RequestError(f"--{flag}={value}: no such file")
            raise _only_here(flag, value)
        place = f"{folder}/{os.path.basename(path)}"
        files[place] = Path(path)
        return place

    for flag in ("model_config", "classes"):
        if given.get(flag):
            flags[flag] = shipped(flag, given[flag], flag)
    if joins := settings.reading.joins.specs():
        flags["join"] = tuple(
            value if spec.field else shipped("join", value, f"join/{number}")
            for number, (value, spec) in enumerate(zip(given["join"], joins, strict=True))
        )
    if text_weights := encoding.text.text_weights:
        places = list(text_weights)
        for number, value in enumerate(text_weights):
            if not is_downloaded(value):  # Any of the shards names them all.
                for shard in all_shards(value):
                    places[number] = shipped("text_weights", shard, f"text_weights/{number}")
        flags["text_weights"] = tuple(places)
    if text_model := _text_model_files(encoding):
        path, parts = text_model
        flags["text_model"] = os.path.normpath(f"text_model/{path}")
        files |= {f"text_model/{name}": file for name, file in parts.items()}
    downloads_model = is_downloaded(locations.normalise(encoding.model))
    if not downloads_model:
        # A bad checkpoint or resolution is better found before the slice is billed. Workers log any warning.
        reachable = encoding if text_model else dataclasses.replace(encoding, text=TextSettings())
        reachable.load(lambda _: None, text_weights=False)
        if encoding.model not in BUILT_IN:
            checkpoint = _checkpoint_files(encoding)
            flags["model"] = next(iter(checkpoint))
            files |= checkpoint
    downloads_text_model = (encoding.text.text_model and not text_model) or any(
        map(is_downloaded, text_weights)
    )
    uses_hub = (
        downloads_model or downloads_text_model or re.search(r"hf://|HF_TOKEN", repr(list(given.values())))
    )
    from huggingface_hub import get_token  # It is slow to import.

    token = get_token() if uses_hub else None  # HF_TOKEN, or else that of `hf auth login`.
    return Portable(flags, files, {"HF_TOKEN": token} if token else {})


def _require_shared(settings: EncodeSettings) -> None:
    for flag, url in (("output", settings.output), ("profile", settings.profile), ("reuse", settings.reuse)):
        if url is not None and (locations.scheme(url) not in _BUCKETS or not url.partition("://")[2]):
            raise RequestError(
                f"--{flag}={locations.public_name(url)}: give a gs:// path. A folder would be on each "
                "worker's own disk, which the others can't see and which goes with the slice"
            )
    paths = [("input", spec) for spec in settings.reading.input]
    if (template := settings.reading.path_template) and os.path.isabs(template):
        paths.append(("path_template", template))
    paths += [("join", spec.url) for spec in settings.reading.joins.specs() if spec.field]
    for flag, path in paths:
        if not locations.scheme(locations.normalise(path)):
            raise _only_here(flag, path)


def _only_here(flag: str, path: str) -> RequestError:
    how = "`gcloud storage cp` or `jaxenc convert`" if flag == "input" else "`gcloud storage cp`"
    return RequestError(
        f"--{flag}={path} is on this machine, where the workers can't read it. Copy it to a bucket "
        f"with {how}, and give the gs:// path"
    )


def _text_model_files(encoding: Encoding) -> tuple[str, dict[str, Path]] | None:
    model = encoding.text.text_model
    if model is None:
        return None
    from jaxenc.models.encoders.text import files_to_ship

    found = files_to_ship(encoding.text)
    if found is None and not is_downloaded(locations.normalise(model)):
        raise RequestError(f"--text_model={model}: no such file or folder")
    return found


def _checkpoint_files(encoding: Encoding) -> dict[str, Path]:
    """The weights, then their config. The rest of a pipeline's or a training run's folder stays here."""
    tree, weights = find_files(locations.normalise(encoding.model))
    if os.path.isdir(weights):
        weights = locate.find_weights(tree, weights)
    files = {f"model/{os.path.basename(weights)}": Path(weights)}
    if encoding.model_config is None:
        if config := read_first_config(tree, locate.config_candidates(tree, weights)):
            files[f"model/config{Path(config.label).suffix}"] = Path(config.label)
    return files
