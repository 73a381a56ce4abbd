"""EDM2's folder: `00000/img-mean-std-00000000.npy`, and `dataset.json`.

Its loader takes every `.npy` file under the folder for a picture, so no other array is written. The key and
the other fields go in the JSON Lines file, which is published last, and so marks its rows as done.
"""

import collections
import json
from collections.abc import Iterator, Mapping

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.export import checks
from jaxenc.export.export import Export, json_text, npy_bytes
from jaxenc.export.rows import Rows
from jaxenc.format import normalization
from jaxenc.format.specs import TIME

_LABELS = "dataset.json"
SD_SCALE = 0.18215


def check(export: Export) -> Iterator[str]:
    name = checks.only_picture(export, "edm2")
    spec = export.pictures[name]
    if spec.role == "codes":
        raise RequestError(
            "--format=edm2 holds a KL model's latents, and the dataset has VQ codes; "
            "encode with --model=sd-vae-ft-mse, or choose --format=npy or hub"
        )
    if TIME in spec.axes:
        raise RequestError(
            "--format=edm2 holds stills: EDM2 would take a clip's frames for channels. Choose --format=hub"
        )
    height, width, channels = spec.shape
    if height != width:
        yield "EDM2 takes only square pictures. For it, encode with one number in --resolution"
    if spec.role == "moments":
        yield from _check_latents(export, channels // 2)
    no_labels = "dataset.json has none: EDM2 then needs --cond=False"
    if "label" not in export.fields or "label" in export.arrays:
        yield f"The dataset has no class labels, so {no_labels}"
    yield from checks.label_type(export, no_labels)
    checks.require_all_labels(
        export, "dataset.json could have none", "drop the others' with rewrite --drop=label"
    )
    yield from checks.left_out([other for other in export.arrays if other != name], "edm2")


def _check_latents(export: Export, channels: int) -> Iterator[str]:
    model = export.model
    if (channels, model["stride"]) != (4, 8) or model["scale"] not in (None, SD_SCALE):
        yield (
            "EDM2 has the SD VAE built in: 4 channels, stride 8, and its statistics. "
            f"This model has {channels} channels, stride {model['stride']} and scale {model['scale']}, "
            "so change the trainer's to match, or encode with --model=sd-vae-ft-mse"
        )
    for message in checks.pixel_range(export, "EDM2", "unit"):
        yield f"{message}. REPA uses -1..1, and also needs the pictures: for it, choose --format=repa"


def write(export: Export, rows: Rows, path: str) -> None:
    write_folders(export, rows, path, {"": checks.only_picture(export, "edm2")})


def write_folders(export: Export, rows: Rows, path: str, fields: Mapping[str, str]) -> None:
    """`fields` gives the field that each folder holds. The JSON Lines file names the first folder's files."""
    with open(path, "w", encoding="utf-8") as rest:
        for number, record in rows:
            names, digits = [], f"{number:08d}"
            for folder, field in fields.items():
                picture, is_latent = record[field], export.specs[field].role == "moments"
                if is_latent:
                    picture = np.concatenate(normalization.mean_and_deviation(picture), axis=-1)
                names.append(f"{folder}{digits[:5]}/{'img-mean-std-' if is_latent else 'img'}{digits}.npy")
                export.put(names[-1], npy_bytes(np.ascontiguousarray(picture.transpose(2, 0, 1))))
            others = {field: value for field, value in record.items() if field not in export.arrays}
            rest.write(json_text({"file": names[0], "fields": others}) + "\n")


def finish(export: Export, files: list[str]) -> Iterator[str]:
    if not export.label:
        export.store.write_json(_LABELS, {"labels": None})
    elif negative := sum(count for label, count in write_labels(export, files, "").items() if label < 0):
        yield f"The label is negative in {negative:,} of the rows. EDM2 stops at such a label"


def write_labels(export: Export, files: list[str], folder: str) -> Mapping[int, int]:
    """Returns the rows of each label. They come from the JSON Lines files, so a rerun reads no record."""
    counts = collections.Counter[int]()
    with export.store.stage() as staged:
        with open(staged.path, "w", encoding="utf-8") as labels:
            labels.write('{"labels": [')
            for file in files:
                for row in map(json.loads, (export.store.read(file) or b"").splitlines()):
                    label = row["fields"][export.label]
                    labels.write(", " * bool(counts) + json.dumps([row["file"].removeprefix(folder), label]))
                    counts[label] += 1
            labels.write("]}")
        export.store.publish(staged.path, folder + _LABELS)
    return counts
