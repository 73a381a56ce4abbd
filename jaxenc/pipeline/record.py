"""A record on its way from the loader to the writer, and how one is put together from its parts."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxenc.format import lists, records
from jaxenc.format.digests import Digest, Form, form_text
from jaxenc.format.notes import Note
from jaxenc.format.specs import Spec
from jaxenc.models.encoders.protocol import Task
from jaxenc.storage.redaction import value_without_secrets
from jaxenc.transforms import fields


class Record(NamedTuple):
    key: str
    data: bytes
    """Serialized, and whole but for the outputs of `tasks` and for `tail`."""
    signature: records.Signature
    tasks: Sequence[tuple[int, Task]] = ()
    """Each after its encoder's number."""
    specs: Sequence[tuple[str, Spec]] = ()
    notes: Sequence[Note] = ()
    bucket: int = 0
    digest: bytes = b""
    form: str = ""
    """See `format/digests.py`. A conversion has neither."""
    tail: bytes = b""
    """Copied outputs, which follow the computed ones."""
    reused: tuple[tuple[int, str], ...] = ()
    """The copied outputs' names, each after its encoder's number."""
    files_stamp: int | None = None
    is_further: bool = False
    """Whether its sample has given a record before, as a file of several clips does."""


class Outputs:
    """What the encoders add to a record: tasks for their steps, and arrays that an older record had."""

    __slots__ = ("_head", "_tail", "reused", "specs", "tasks")

    def __init__(self) -> None:
        self.tasks: list[tuple[int, Task]] = []
        self.specs: list[tuple[str, Spec]] = []
        self.reused: tuple[tuple[int, str], ...] = ()
        self._head = self._tail = b""

    def add(self, encoder: int, tasks: Sequence[Task], copies: Sequence[np.ndarray] = ()) -> tuple[str, ...]:
        """Returns the fields' names. With `copies`, an array for each, the tasks aren't run."""
        specs = [output for task in tasks for output in task.outputs]
        self.specs += specs
        if not copies:
            self.tasks += [(encoder, task) for task in tasks]
        for (name, spec), array in zip(specs, copies, strict=True) if copies else ():
            if (array.dtype.name, array.shape) != spec[:2]:
                raise AssertionError(
                    f"the old {name} is {array.dtype} {array.shape}, and should be {spec[:2]}"
                )
            # In the order in which the writer would have added them, so that the bytes are a fresh run's.
            field = records.tensor_prefix(name, array.nbytes) + array.tobytes()
            if self.tasks:
                self._tail += field
            else:
                self._head += field
        names = tuple(dict.fromkeys([lists.field_of(name) for name, _ in specs]))
        if copies:
            self.reused += tuple((encoder, name) for name in names)
        return names

    def record(
        self, values: dict[str, Any], notes: Sequence[Note], bucket: int, digest: Digest, form: Form
    ) -> Record:
        """`values` must have a `Tensor` for each of these outputs: see `reserve`."""
        clean = {
            name: value if isinstance(value, records.Tensor) else value_without_secrets(value)
            for name, value in values.items()
        }
        data, signature = records.serialize(clean)
        if self._head:
            data += self._head
        return Record(
            values["key"],
            data,
            signature,
            self.tasks,
            self.specs,
            notes,
            bucket,
            digest.packed(),
            form_text(form),
            self._tail,
            self.reused,
        )

    def reserve(self, values: dict[str, Any]) -> None:
        for name, spec in self.specs:
            field = lists.field_of(name)  # A list's field must be free too.
            fields.add(values, field if field in values else name, records.Tensor(spec.dtype, spec.shape))


def source_name(name: str, chosen: fields.Fields) -> str:
    """What a field was called before --rename."""
    return next((old for old, new in chosen.new_names.items() if new == name), name)


def renamed(tasks: Iterable[Task], chosen: fields.Fields) -> list[Task]:
    if not (names := chosen.new_names):
        return list(tasks)
    return [
        task._replace(outputs=tuple((lists.renamed(name, names), spec) for name, spec in task.outputs))
        for task in tasks
    ]
