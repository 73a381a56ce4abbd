"""ByT5's token ids, equal to those of transformers' `ByT5Tokenizer`."""

import re

import numpy as np

PAD, END, _FIRST_BYTE, FIRST_EXTRA = 0, 1, 3, 259
_SPECIAL = {"<pad>": PAD, "</s>": END, "<unk>": 2} | {f"<extra_id_{i}>": FIRST_EXTRA + i for i in range(125)}
_CANDIDATE = re.compile(r"(<pad>|</s>|<unk>|<extra_id_(?:\d|[1-9]\d|1[01]\d|12[0-4])>)", re.ASCII)


def input_ids(text: str, length: int) -> np.ndarray:
    """uint16 `[length]`: the text, cut to leave room for the end token, then padding."""
    ids, _ = cut_ids(text, length)
    return np.array(ids + [PAD] * (length - len(ids)), np.uint16)


def cut_ids(text: str, length: int) -> tuple[list[int], bool]:
    """At most `length` ids with the end token, and whether the text was cut to fit."""
    pieces = _CANDIDATE.split(text)
    for i in range(1, len(pieces), 2):
        if _SPECIAL[pieces[i]] < _FIRST_BYTE:  # These three swallow the white space around them.
            pieces[i - 1], pieces[i + 1] = pieces[i - 1].rstrip(), pieces[i + 1].lstrip()
    ids: list[int] = []
    for i, piece in enumerate(pieces):
        ids += (
            [_SPECIAL[piece]] if i % 2 else [b + _FIRST_BYTE for b in piece.encode(errors="replace")[:length]]
        )
    kept = ids[: length - 1]
    return kept if kept[-1:] == [END] else [*kept, END], len(ids) > len(kept)
