"""Something that the user should know about a sample which was written all the same."""

from typing import NamedTuple


class Note(NamedTuple):
    """A job counts the records with each note. The summary and the manifest's `notes` give the counts."""

    name: str
    """Its key in the manifest, such as `truncated_captions`."""
    message: str
    """It follows "N records: ", and is the same for every sample."""
    is_warning: bool = True
    """A warning is also printed when it first occurs, with the sample's key."""
