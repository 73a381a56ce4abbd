"""Parquet for the Hugging Face Hub: the fields' own names and shapes, class names, and a dataset card."""

import collections
import json
import re
import string
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import yaml

from jaxenc.dataset.fields import fields_with_views, job_settings
from jaxenc.export import arrow, checks
from jaxenc.export.export import Export
from jaxenc.export.folder import CONSTANTS, MARKER
from jaxenc.export.rows import Rows
from jaxenc.format.normalization import LOG_VARIANCE_RANGE, Normalization
from jaxenc.format.specs import CHANNEL, MOMENT_ROLES, TOKEN, VIEW
from jaxenc.models.loading.presets import PRESETS
from jaxenc.wording import counted

_CONTENTS = {"vq": "VQ codes", "kl": "VAE moments", "pixels": "pixels"}
_SETTINGS = ("resolution", "resize", "resize_filter", "crop", "flip", "views")
_CLASSES_SHOWN = 10


def check(export: Export) -> Iterator[str]:
    if export.model["kind"] == "kl" and not Normalization.of(export.model).is_known:
        yield "The model's files give no scale for its latents, so the card's code leaves them unscaled"
    if len(export.class_fields) > 1:
        yield (
            f"Either {' or '.join(export.class_fields)} may be the class, so neither gets the class "
            "names. Remove the other with rewrite --drop"
        )


def write(export: Export, rows: Rows, path: str) -> None:
    columns, features = [], {}
    for name, new in export.names({}, verbatim=True).items():
        column = arrow.column(export, name, new)
        if pa.types.is_list(column.field.type) and (feature := _array_feature(export, name)):
            features[new] = feature
            # `datasets` believes a feature only if the column has its Arrow extension type.
            extension = {
                "ARROW:extension:name": f"datasets.features.features.{feature['_type']}ExtensionType",
                "ARROW:extension:metadata": json.dumps([feature["shape"], feature["dtype"]]),
            }
            column = column._replace(field=column.field.with_metadata(extension))
        elif export.class_fields == [name]:
            features[new] = {"_type": "ClassLabel", "names": _class_names(export)}
        columns.append(column)
    arrow.write(export, rows, path, columns, {"huggingface": json.dumps({"info": {"features": features}})})


def _array_feature(export: Export, name: str) -> dict[str, Any] | None:
    """`Array2D` to `Array5D` let only the first axis vary, and misread an absent array. Others stay lists."""
    shape = export.specs[name].shape
    if not 2 <= len(shape) <= 5 or None in shape[1:] or 0 in shape or export.absent(name):
        return None
    return {"_type": f"Array{len(shape)}D", "shape": shape, "dtype": arrow.dtype(export, name).name}


def finish(export: Export, files: list[str]) -> Iterator[str]:
    # `datasets` caches a local folder by its name and its card's YAML, not by its data. So the pattern keeps
    # the end of the files' names, which differs between exports.
    pattern = f"data/train-*-{files[0].rpartition('-')[2]}"
    if export.store.write("README.md", _card(export, pattern).encode(), replace=False):  # It may be edited.
        yield "README.md: the dataset card. Add the data's source and licence before you publish it"


def _card(export: Export, files: str) -> str:
    """`files` is a pattern for the parquet files.

    Names come from the user's data, so each is escaped, and none enters the YAML.
    """
    header = {
        "tags": ["jaxenc"],
        "configs": [{"config_name": "default", "data_files": [{"split": "train", "path": files}]}],
    }
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        "",
        f"# {counted(export.count, 'row')} of {_CONTENTS[export.model['kind']]}",
        "",
        "Encoded with jaxenc, which isn't needed to read it.",
        "",
        "## How it was made",
        "",
        *_table(("Setting", "Value"), _facts(export)),
        "",
        "## Fields",
        "",
        *_table(("Field", "Type", "Shape", "Notes"), _fields(export)),
        "",
        "## In PyTorch",
        "",
        "```python",
        *_code(export),
        "```",
    ]
    if export.manifest.get("constants"):
        lines += ["", f"`{CONSTANTS}/` holds the empty caption's embeddings, for classifier-free guidance."]
    return "\n".join([*lines, "", f"`{MARKER}` describes the fields and the models as JSON.", ""])


def _class_names(export: Export) -> list[str]:
    """`datasets` refuses a name that repeats, as ImageNet's `crane` does, so those get their label."""
    names = [str(name) for name in export.manifest["classes"]]
    while len(counts := collections.Counter(names)) < len(names):
        names = [f"{name} ({label})" if counts[name] > 1 else name for label, name in enumerate(names)]
    return names


def _escaped(value: object) -> str:
    """Markdown that shows `value` as it is, on one line and inside a table."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))
    if re.fullmatch(r"[\w./@-]+", shown, re.ASCII):
        return f"`{shown}`"
    return "".join(f"\\{letter}" if letter in string.punctuation else letter for letter in shown)


def _table(titles: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in (titles, ("---",) * len(titles), *rows)]


def _model_name(model: dict[str, Any]) -> str:
    """A path or an address may be private, so only its end is shown."""
    name = model["name"].removeprefix("hf://")
    if preset := PRESETS.get(name):
        file = f", {_escaped(preset.path)}" if preset.path else ""
        return f"{_escaped(name)}, from {_escaped(preset.source)}{file}"
    if name.startswith(("/", "~", ".")) or "://" in name:
        end = name.partition("?")[0].rstrip("/").rpartition("/")[2]
        return f"the file or folder {_escaped(end)}"
    return _escaped(name)


def _facts(export: Export) -> list[tuple[str, str]]:
    model, facts = export.model, []
    if model["kind"] != "pixels":
        facts += [
            ("Model", _model_name(model)),
            ("jaxenc's hash of its weights", _escaped(model["weights_hash"])),
            ("Pixels given to it", checks.PIXEL_RANGES[model["pixel_range"]]),
            ("Pixels to a position", f"{model['stride']} x {model['stride']}"),
        ]
        facts += [
            (name.replace("_", " ").capitalize(), _escaped(model[name]))
            for name in ("codebook_size", "precision")
            if model.get(name)
        ]
    if model.get("causal"):
        facts.append(("Frames to a latent frame", f"1 for the first, then {_escaped(model['time_stride'])}"))
    if text_model := export.manifest.get("text_model"):
        kind = f" ({_escaped(text_model['pipeline'])})" if text_model["pipeline"] else ""
        facts.append(("Text model", _model_name(text_model) + kind))
    settings = job_settings(export.manifest)
    merged = [source.get("settings", {}) for source in export.manifest.get("sources", ())] or [{}]
    for name in _SETTINGS:
        if any(values := [(settings | own).get(name) for own in merged]):
            shown = dict.fromkeys(_escaped(value) if value else "the default" for value in values)
            facts.append((f"`--{name}`", " or ".join(shown)))
    if buckets := [bucket for bucket in export.manifest.get("buckets") or () if bucket["count"]]:
        sizes = ("{}x{}: {:,}".format(*bucket["size"], bucket["count"]) for bucket in buckets)
        facts.append(("Rows of each height and width", "; ".join(sizes)))
    return facts


def _fields(export: Export) -> Iterable[tuple[str, str, str, str]]:
    for name, new in export.names({}, verbatim=True).items():
        kind, shape, notes = export.fields[name]["type"], "", []
        if spec := export.specs.get(name):
            sides = zip(spec.axes, spec.shape, strict=True)
            kind = arrow.dtype(export, name).name
            shape = ", ".join(
                f"{_escaped(axis) if axis else ''} {'any' if n is None else n}".strip() for axis, n in sides
            )
            if spec.role == "first_frame":
                notes.append("The clip with its later frames grey. Condition on the normalised mean.")
            if spec.role in MOMENT_ROLES:
                notes.append("Unscaled: the channels hold the mean, then the log-variance.")
        elif kind in ("json", "mixed"):
            kind = "JSON text"
        if export.class_fields == [name]:
            classes = _class_names(export)
            more = ", ..." if len(classes) > _CLASSES_SHOWN else ""
            shown = ", ".join(map(_escaped, classes[:_CLASSES_SHOWN]))
            notes.append(f"{counted(len(classes), 'class', 'classes')}: {shown}{more}")
        if absent := export.absent(name):
            notes.append(f"Absent from {counted(absent, 'row')}.")
        yield _escaped(new), kind, shape, " ".join(notes)


def _code(export: Export) -> list[str]:
    """A `repr` is one line of plain Python, so no name can end the code block or run as code."""
    lines = [
        "import os",
        "",
        "import torch",
        "from datasets import load_dataset",
        "",
        "path = os.getcwd()  # The folder that holds this card, or the dataset's id on the Hub.",
        'rows = load_dataset(path, split="train").with_format("torch")',
    ]
    names = export.names({}, verbatim=True)
    main = export.main_codes or next(iter(export.pictures), None)
    if main:
        lines += ["", "", *_picture_code(export, main, names[main])]
    if uneven := [names[name] for name, spec in export.pictures.items() if None in spec.shape]:
        lines += ["", "", *_batch_code(uneven)]
    if export.has_caption_axis:
        lines += [
            "",
            "",
            "# A row has a list of captions, and each embedding's first axis is those. Draw one for all.",
        ]
    if export.embedding and export.padding["pads_with_zeros"]:
        lines += [
            *([] if export.has_caption_axis else ["", ""]),
            *_text_code(export, export.embedding, names),
        ]
    return lines


def _batch_code(columns: list[str]) -> list[str]:
    """For buckets, and for clips of several lengths."""
    return [
        "def batches(batch_size, seed=0):",
        '    """One epoch, as lists of rows of one size, for torch.stack. The last ones may be short."""',
        "    waiting = {}",
        "    for row in rows.shuffle(seed=seed):",
        f"        size = tuple(None if row[name] is None else row[name].shape for name in {columns!r})",
        "        waiting.setdefault(size, []).append(row)",
        "        if len(waiting[size]) == batch_size:",
        "            yield waiting.pop(size)",
        "    yield from waiting.values()",
    ]


def _text_code(export: Export, name: str, names: dict[str, str]) -> list[str]:
    length, axes = int(export.padding["length"]), export.specs[name].axes
    unpadded = "0, 0, " * (len(axes) - 1 - axes.index(TOKEN))  # `pad` starts from the last axis.
    arguments, tokens = "row", f"row[{names[name]!r}]"
    if export.has_caption_axis:
        arguments, tokens = "row, caption", f"{tokens}[caption]"
        if lengths := export.fields[name].get("lengths"):
            tokens += f"[: row[{names[lengths]!r}][caption]]"
    return [
        f"def text_embedding({arguments}):",
        f"    tokens = {tokens}.float()",
        f"    padded = torch.nn.functional.pad(tokens, ({unpadded}0, {length} - len(tokens)))",
        f"    return padded, torch.arange({length}) < len(tokens)  # The mask is true for real tokens.",
    ]


def _picture_code(export: Export, name: str, column: str) -> list[str]:
    spec = export.pictures[name]
    function, cast = {"moments": ("latents", "float()"), "codes": ("codes", "long()")}.get(
        spec.role, ("pixels", "byte()")
    )
    # A view that each call drew for itself would pair a picture with its mirror's mask or target.
    shares_view = len(fields_with_views(export.manifest)) > 1
    lines = [
        f"def {function}(row, {'view, ' if shares_view else ''}field={column!r}):",
        f"    stored = row[field].{cast}",
    ]
    if shares_view:
        lines.insert(
            0, f"# Draw one view for all of a row's fields: view = torch.randint({export.views}, ())"
        )
        lines.append("    stored = stored[view]")
    elif VIEW in spec.axes:
        lines.append("    stored = stored[torch.randint(len(stored), ())]  # One of its views.")
    axes = ", ".join(re.sub(r"\W", "", axis) for axis in spec.axes if axis not in (VIEW, CHANNEL))
    if spec.role == "codes":
        return [*lines, f"    return stored  # [{axes}]"]
    if spec.role == "pixels":
        return [*lines, f"    return stored.movedim(-1, 0)  # [channel, {axes}]"]
    return [
        *lines,
        "    mean, log_variance = stored.chunk(2, dim=-1)",
        f"    z = mean + torch.exp(0.5 * log_variance.clamp{LOG_VARIANCE_RANGE}) * torch.randn_like(mean)",
        *(f"    {line}" for line in _normalization_code(Normalization.of(export.model))),
        f"    return z.movedim(-1, 0)  # [channel, {axes}]",
    ]


def _normalization_code(scaling: Normalization) -> list[str]:
    if scaling.scale is not None:
        shifted = f"(z - {scaling.shift!r})" if scaling.shift else "z"
        return [f"z = {shifted} * {scaling.scale!r}"]
    statistics = scaling.statistics
    if statistics is None:
        return ["# The model's files give no scale, so z is unscaled."]
    lines = [*_tensor_code("shift", statistics.mean), *_tensor_code("std", statistics.std)]
    if statistics.patch != (1, 1):
        rows, columns = map(int, statistics.patch)
        lines += [
            f"# The statistics go by channel, and by place in each {rows}x{columns} patch.",
            f"y, x = torch.arange(z.shape[-3])[:, None] % {rows}, torch.arange(z.shape[-2]) % {columns}",
            f"shift, std = (t.view(-1, {rows}, {columns}).movedim(0, -1)[y, x] for t in (shift, std))",
        ]
    scale = "" if statistics.scale == 1 else f" * {statistics.scale!r}"
    return [*lines, f"z = (z - shift) / std{scale}"]


def _tensor_code(name: str, values: tuple[float, ...]) -> list[str]:
    numbers = ", ".join(repr(float(f"{value:.8g}")) for value in values)
    return textwrap.wrap(
        f"{name} = torch.tensor([{numbers}])", 100, subsequent_indent="    ", break_on_hyphens=False
    )
