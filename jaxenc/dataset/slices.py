"""What slicing a dataset gives."""

import dataclasses
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Records(Sequence[dict[str, Any]]):
    """Some of a dataset's records. Each is read when it is asked for, so a slice takes no memory."""

    dataset: Any
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Records(self.dataset, self.numbers[index])
        return self.dataset[self.numbers[index]]
