"""The table of export formats, and `export`'s flags. A new format is a row here and a module of that name.

The module has these functions, of which the last two are optional:

- `check(export)` yields what the user should know, or refuses the dataset, before anything is written;
- `write(export, rows, path)` writes one file. Files of single rows go through `export.put`;
- `is_whole(export, file)` says whether a rerun may pass over a file that is there;
- `finish(export, files)` writes what comes last, and yields messages too.
"""

import dataclasses
from typing import TYPE_CHECKING, Literal, NamedTuple

from jaxenc.errors import RequestError
from jaxenc.options import option, require_at_least, required


class Format(NamedTuple):
    reader: str
    file_name: str
    rows_per_file: int | None = 10_000
    """By default. None for all."""
    takes_buckets: bool = False
    """Whether its pictures may differ in size."""
    takes_views: bool = False
    """Whether its reader has an axis for them. If not, each view is a row."""
    limits_bytes: bool = False
    """By default, large rows make shorter files."""
    has_fixed_fields: bool = False
    """It holds only what its trainer reads: no other names, and no empty caption."""
    draws_noise: bool = False
    reads_folder_names: bool = False
    """What it writes depends on the folders that the pictures lay in."""
    reads_every_file: bool = False
    """Its trainer reads hidden files too. So a finished export has no marker, and its files' names say
    which request they are from."""


_CACHE = Format(
    "",
    "index/part-{index}.jsonl",
    1000,
    takes_buckets=True,
    has_fixed_fields=True,
    draws_noise=True,
    reads_folder_names=True,
)

FORMATS = {
    "parquet": Format("dalle-mini", "part-{index}.parquet", 100_000, takes_buckets=True),
    "webdataset": Format("discrete-interpolants", "part-{index}.tar", takes_buckets=True),
    "hdf5": Format("discrete-interpolants", "part-{index}.h5", None),
    "npy": Format("LlamaGen", "part-{index}.jsonl", takes_views=True),
    "hub": Format(
        "datasets.load_dataset",
        "data/train-{index}-of-{count}-{request}.parquet",
        100_000,
        takes_buckets=True,
        takes_views=True,
        limits_bytes=True,
    ),
    "edm2": Format("EDM2", "part-{index}.jsonl", has_fixed_fields=True),
    "repa": Format("REPA", "part-{index}.jsonl", has_fixed_fields=True),
    "rar": Format("RAR", "part-{index}.jsonl", None, has_fixed_fields=True),
    "maxdiffusion": Format(
        "its SD, SDXL, Flux and Wan trainers",
        "part-{index}-of-{count}-{request}.tfrec",
        limits_bytes=True,
        has_fixed_fields=True,
        draws_noise=True,
        reads_every_file=True,
    ),
    "musubi": _CACHE._replace(reader="musubi-tuner"),
    "sd-scripts": _CACHE._replace(reader="kohya's sd-scripts", takes_views=True),
}

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[tuple(FORMATS)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings:
    input: str = required("An encoded dataset.")
    output: str = required("The folder or gs:// path to write. Give it again to resume.")
    format: FormatName = required(  # noqa: RUF009
        "; ".join(f"{name} is for {it.reader}" for name, it in FORMATS.items()) + "."
    )
    rows_per_file: int | None = option(
        None,
        "By default 100,000 for parquet, 10,000 for tars, all for hdf5 and rar; "
        "at most about 500 MB for hub and maxdiffusion.",
    )
    shuffle: bool = option(False, "Mix the records, as a dataset sorted by class needs.")
    seed: int = option(0, "Decides the order that --shuffle gives, and the noise in sampled latents.")
    rename: tuple[str, ...] = option((), "FIELD=NAME, in place of the name that the format's trainer uses.")
    row_per_view: bool = option(False, "For hub and npy: give each view a row, as the other formats do.")
    caption_list: bool = option(
        False,
        "For webdataset: write caption.json and caption_feat.npy as discrete-interpolants' "
        "text loader reads them.",
    )

    text_model: str | None = option(
        None, "For sd-scripts: the dataset's text pipeline, if it has moved. Its weights aren't read."
    )

    def __post_init__(self) -> None:
        require_at_least(1, rows_per_file=self.rows_per_file)
        if self.rename and FORMATS[self.format].has_fixed_fields:
            raise RequestError(
                f"--rename can't go with --format={self.format}, whose names are the trainer's"
            )
        if self.caption_list and self.format != "webdataset":
            raise RequestError("--caption_list goes only with --format=webdataset")
        if self.text_model and self.format != "sd-scripts":
            raise RequestError(
                "--text_model goes only with --format=sd-scripts. To add embeddings, give it to rewrite"
            )
