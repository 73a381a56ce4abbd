"""JSON Lines of `class_id` and `tokens`, a flat list of codes, as RAR reads them.

RAR passes over a row's other fields, so the key and the caption come along.
"""

import json
import math
from collections.abc import Iterator

from jaxenc.errors import RequestError
from jaxenc.export import checks
from jaxenc.export.export import Export, json_text
from jaxenc.export.rows import Rows

_MASKGIT = {"codebook_size": 1024, "stride": 16, "pixel_range": "unit"}


def check(export: Export) -> Iterator[str]:
    name, model = checks.only_still(export, "rar"), export.model
    faults = [*checks.label_faults(export)]
    if model["kind"] != "vq":
        faults.insert(0, ("the dataset holds no VQ codes", "--model=maskgit"))
    if faults:
        causes, flags = zip(*faults, strict=True)
        raise RequestError(f"RAR can't read this: {'; '.join(causes)}. Encode with {' and '.join(flags)}")
    # RAR numbers its mask, the classes and "no class" after the codes, so each count must be right.
    settings = {
        "model.vq_model.codebook_size": model["codebook_size"],
        "model.generator.image_seq_len": math.prod(export.pictures[name].shape),
        "model.generator.condition_num_classes": checks.count_classes(export, "RAR"),
    }
    is_one_file = (export.settings.rows_per_file or export.count) >= export.count
    file = "part-00000.jsonl" if is_one_file else "one file that joins all the parts (cat part-*.jsonl)"
    yield (
        f"For RAR: set {', '.join(f'{setting}={value}' for setting, value in settings.items())}, "
        f"and dataset.params.pretokenization to {file}"
    )
    if any(model[fact] != usual for fact, usual in _MASKGIT.items()):
        yield (
            "RAR decodes its samples with MaskGIT's VQGAN (1,024 codes, stride 16, pixels in 0..1), which "
            "these codes aren't from. Give its samples to jaxenc decode, or encode with --model=maskgit"
        )
    yield from checks.left_out([other for other in export.arrays if other != name], "rar")


def write(export: Export, rows: Rows, path: str) -> None:
    main = checks.only_still(export, "rar")
    names = export.names({main: "tokens", export.label: "class_id"}, verbatim=True)
    with open(path, "w", encoding="ascii") as file:  # RAR opens it in the locale's encoding.
        for _, record in rows:
            others = {new: record[name] for name, new in names.items() if name not in export.arrays}
            row = json.loads(json_text(others)) | {"tokens": record[main].ravel().tolist()}
            file.write(json.dumps(row, separators=(",", ":")) + "\n")
