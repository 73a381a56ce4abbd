"""A model repository on the Hugging Face Hub. `huggingface_hub` does the caching and the logging in."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from jaxenc.errors import RequestError, describe
from jaxenc.models.checkpoints.locate import Files, entries_among

_TIMEOUT_SECONDS = 20
_ELSEWHERE = "Or download it elsewhere, and pass the folder as the model."


def hub_files(repo: str, revision: str | None) -> Files:
    """The repository's files, each downloaded when it is fetched; the cached ones if the Hub is down."""
    name = f"{repo}@{revision}" if revision else repo
    with _explained(repo, name):
        try:
            # Not `list_repo_files`, whose retries would hold up each run on a host without a network.
            info = huggingface_hub.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
            paths = [file.rfilename for file in info.siblings or ()]
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception as error:
            if (snapshot := _cached_snapshot(repo, revision or "main")) is None:
                raise
            return _cached_files(snapshot, name, _advice(repo, error))

    def fetch(path: str) -> Path:
        if path not in paths:
            raise RequestError(f"{name}: the repository has no {path}.")
        with _explained(repo, name):
            return Path(huggingface_hub.hf_hub_download(repo, path, revision=revision))

    return Files(functools.partial(entries_among, paths), fetch, lambda path: f"{name}/{path}".rstrip("/"))


def _cached_files(snapshot: Path, name: str, advice: str) -> Files:
    paths = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]

    def fetch(path: str) -> Path:
        if path not in paths:
            raise RequestError(f"{name}/{path}: {advice}")
        return snapshot / path

    return Files(functools.partial(entries_among, paths), fetch, lambda path: str(snapshot / path))


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    with contextlib.suppress(errors.CacheNotFound):
        for cached in huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos:
            for snapshot in cached.revisions if (cached.repo_type, cached.repo_id) == ("model", repo) else ():
                if revision == snapshot.commit_hash or revision in snapshot.refs:
                    return snapshot.snapshot_path
    return None


@contextlib.contextmanager
def _explained(repo: str, name: str) -> Iterator[None]:
    """Turns the client's errors, and those of the HTTP library under it, into advice."""
    try:
        yield
    except Exception as error:
        raise RequestError(f"{name}: {_advice(repo, error)}") from error


def _advice(repo: str, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return (
            f"the model is gated. Accept its terms at https://huggingface.co/{repo}, then log in with"
            " `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "the Hub has this model, but no such revision. Give a branch, a tag or a commit after the @."
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status == 404 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "no such file or folder here, and no such model on the Hub. Check the name; for a private"
            " model, log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"it isn't in the cache, and offline mode is on. Unset HF_HUB_OFFLINE. {_ELSEWHERE}"
    if status:
        remedy = "Check HF_TOKEN and your access to it." if status in (401, 403) else "Try again later."
        return f"the Hub answered with status {status}. {remedy} {_ELSEWHERE}"
    return (
        f"it isn't in the cache, and its download failed ({describe(error)}). Check the network. {_ELSEWHERE}"
    )
