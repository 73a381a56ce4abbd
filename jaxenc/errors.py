"""The ways a job goes wrong, by how much each one stops."""


class RequestError(ValueError):
    """The request is wrong, so running it again won't help. Commands exit 2."""


class UnitError(Exception):
    """A shard, or the storage under it, failed. A rerun may succeed. Commands exit 1."""


class StorageError(UnitError):
    """A disk, a network, a server or a pipe's command failed. It says nothing of the data behind it.

    So no flag accepts it as damage, and nothing is removed on its word.
    """


class SampleError(Exception):
    """One sample is unusable. It is skipped, and this message goes on file as the reason."""

    def __init__(self, reason: str, *, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected
        """True for a loss that says nothing of the job's health, such as a lasting 404."""


class GoneForGood(SampleError):
    """A URL that isn't worth asking for again: a lasting 404, or a site that has opted out."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, expected=True)


class OtherJob(RequestError):
    """The output holds a job with another input or other settings. A new output could reuse its records."""


class CallerError(RuntimeError):
    """Code that was given to `jaxenc.encode` raised. It stops the job, and is the `__cause__`."""


def describe(error: BaseException) -> str:
    """One line that names the cause, without a traceback."""
    text = " ".join(str(error).split())
    if isinstance(error, RequestError | UnitError | SampleError | CallerError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
