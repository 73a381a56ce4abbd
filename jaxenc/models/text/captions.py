"""From a sample's field to the tasks that embed its captions. It runs in the loader, without JAX."""

import dataclasses
from collections.abc import Callable

from jaxenc.errors import SampleError
from jaxenc.format.lists import element_name
from jaxenc.format.notes import Note
from jaxenc.format.specs import stored_bytes
from jaxenc.models.encoders.protocol import CutSample, Task
from jaxenc.transforms.captions import captions_in
from jaxenc.wording import byte_size

_MOST_BYTES = 10**9  # Protobuf can't read a record of 2 GiB.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareCaption:
    field: str
    task: Callable[[str, list[Note]], Task]
    """The model's part: a caption's one item, and the specs of its results. It may add notes."""

    def __call__(self, sample: CutSample) -> list[Task]:
        """A list of captions gives a task for each, and so lists of results."""
        captions = captions_in(sample.field(self.field), self.field)
        if isinstance(captions, str):
            return [self.task(captions, sample.notes)]
        if not captions:
            message = f"there is no {self.field}, so the embedding is that of the empty text"
            sample.notes.append(Note("missing_captions", message))
            return [self.task("", sample.notes)]
        tasks = [self.task(caption, sample.notes) for caption in captions]
        if (size := sum(stored_bytes(spec) for task in tasks for _, spec in task.outputs)) > _MOST_BYTES:
            raise SampleError(
                f"the embeddings of its {len(tasks):,} captions would take {byte_size(size)}, and a record "
                f"holds {byte_size(_MOST_BYTES)} of them"
            )
        return [
            task._replace(outputs=tuple((element_name(name, index), spec) for name, spec in task.outputs))
            for index, task in enumerate(tasks)
        ]
