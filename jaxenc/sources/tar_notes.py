"""Which of a tar's samples a unit takes, and warnings of what only a pass over the tar can show."""

from collections.abc import Iterator
from typing import Any

from jaxenc.format.notes import Note
from jaxenc.sources import splits, tar
from jaxenc.sources.base import Context, Unit
from jaxenc.sources.grouping import Files
from jaxenc.sources.tar_samples import has_media

METADATA_ADVICE = "a metadata file, which isn't read inside a tar; extract it, and give it as --join"
_METADATA = Note("unread_metadata", f"their tar holds {METADATA_ADVICE}")
_MERGED = Note(
    "merged_splits",
    "in another split's folder than the first samples of their tar; --input_split=NAME encodes one split",
)
_UNSPLIT = Note(
    "unsplit_taken",
    "their tar seems to hold splits, and --input_split also took its pictures that lie in no split's folder; "
    "unpack the tar to leave those out",
)


class Selection:
    """One pass over a whole tar or a piece. Both must take the same samples, whose places seed the crops."""

    def __init__(self, unit: Unit, context: Context) -> None:
        self._chosen, self._context = unit.note("split"), context
        self.seen: dict[str, Any] = dict(unit.note("seen", {}))
        """Plain JSON. A piece starts with what planning saw in the whole tar."""

    def takes(self, key: str, files: Files) -> bool:
        if not has_media(files):
            # Until the sidecars are known, an inner archive of any split shows that this is a tar of tars.
            if self._context.sidecars is None and tar.is_archive(files[0][1].name):
                return True
            return splits.takes_folder(self._chosen, key.rpartition("/")[0])
        folder = key.rpartition("/")[0]
        is_taken, split = splits.takes_folder(self._chosen, folder), splits.suspected(folder)
        if split and is_taken:
            self.seen.setdefault("first_split", split)
        if self._chosen and self._chosen.get("unsplit_too"):
            if split:
                self.seen["split"] = True
            if not splits.of_folder(folder):
                self.seen["unsplit"] = True
        return is_taken

    def notes(self, key: str) -> list[Note]:
        notes, split = [], splits.suspected(key.rpartition("/")[0])
        if self.seen.get("split") and self.seen.get("unsplit"):
            notes.append(_UNSPLIT)
        elif split and splits.are_several((split, self.seen.get("first_split", split))):
            notes.append(_MERGED)
        if self.seen.get("metadata") and not self._context.joins.join:
            notes.append(_METADATA)
        return notes


def one_behind(found: Iterator[tuple[str, Files]]) -> Iterator[tuple[str, Files]]:
    """Gives each sample once the next is found, so that the last can bear notes on what follows it."""
    held = None
    try:
        for sample in found:
            if held:
                yield held
            held = sample
    except Exception:
        if held:
            yield held
        raise
    if held:
        yield held
