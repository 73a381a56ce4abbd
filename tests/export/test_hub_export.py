"""`--format=hub`, opened by `datasets`, and its card."""

import ast
import json
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
import pytest
import yaml
from made_up import latent_rows, write_bucketed, write_dataset, write_latents
from making import ROOT
from markdown_it import MarkdownIt

import jaxenc


@pytest.fixture
def hub(cli, tmp_path):
    def run(input, *flags):
        cli("export", f"--input={input}", "--output=x", "--format=hub", *flags)
        return datasets.load_dataset("x", split="train", cache_dir=str(tmp_path / "cache"))

    return run


def assert_equal_to_source(rows, source):
    dataset = jaxenc.open_dataset(source)
    fields = dataset.manifest["fields"]
    assert rows.column_names == list(fields)
    for row, record in zip(rows, dataset, strict=True):
        for name, value in record.items():
            if fields[name]["type"] in ("json", "mixed") and value is not None:
                row[name] = json.loads(row[name])
            assert row[name] == (value.tolist() if isinstance(value, np.ndarray) else value), name


@pytest.mark.parametrize("name", ["images", "clips", "awkward", "format_1", "format_2"])
def test_datasets_reads_what_the_source_holds(hub, request, name):
    source = ROOT / f"tests/stored/{name}/finished" if "format" in name else request.getfixturevalue(name)
    assert_equal_to_source(hub(source, "--rows_per_file=4"), source)


def test_shapes_types_and_class_names_are_declared(hub):
    rows = latent_rows(views=2, frames=3, dtype=np.float16)
    rows = write_latents("in", rows, pipeline="Wan", padded=True, classes=["crane", "no", "crane"])
    loaded = hub("in")
    assert_equal_to_source(loaded, "in")
    assert loaded.features["image_moments"] == datasets.Array5D((2, 3, 4, 6, 8), "float16")
    assert loaded.features["caption_embedding"] == datasets.Array2D((None, 3), "float16")
    assert loaded.features["label"].names == ["crane (0)", "no", "crane (2)"]
    np.testing.assert_array_equal(loaded.with_format("numpy")[3]["image_moments"], rows[3]["image_moments"])
    streamed = datasets.load_dataset("x", split="train", streaming=True)
    assert streamed.features == loaded.features and next(iter(streamed))["key"] == "0"
    assert "`sd-vae-ft-mse`, from `stabilityai/sd-vae-ft-mse`" in Path("x/README.md").read_text()


def test_arrays_of_any_shape_and_labels_beyond_the_classes(hub):
    arrays = {
        "single": [np.array(1.5), np.array(2.5)],
        "empty": [np.zeros((0, 3), bool), np.ones((2, 3), bool)],
        "ragged": [np.ones((1, 2), np.uint16), np.ones((2, 3), np.uint16)],
        "absent": [None, np.ones((2, 2), np.uint8)],
        "deep": [np.ones((1,) * 6, np.int8)] * 2,
        "label": [-1, 7],
    }
    rows = [
        row | {name: values[n] for name, values in arrays.items()} for n, row in enumerate(latent_rows(2))
    ]
    write_latents("in", rows, classes=["a", "b"])
    assert_equal_to_source(hub("in"), "in")


def test_a_new_export_in_an_old_ones_place_is_not_read_from_the_cache(hub, views, awkward):
    for source in (views, awkward):
        assert_equal_to_source(hub(source), source)
        shutil.rmtree("x")


def test_a_rerun_keeps_an_edited_card(hub, views):
    hub(views)
    edited = Path("x/README.md").read_text() + "Licence: CC0"
    Path("x/README.md").write_text(edited)
    hub(views)
    assert Path("x/README.md").read_text() == edited


def test_users_text_stays_text_in_the_card(hub):
    odd = [
        "a|b\n# title",
        "```\nimport os",
        "<img src=x> [a](b) *c* &amp;",
        "---\nconfigs: []",
        "'\"\\ `x` _y_",
    ]
    picture = "".join(odd)
    rows = [{"key": "0", "label": 0, picture: np.zeros((1, 1, 2), np.float32), **dict.fromkeys(odd, "")}]
    model = {"kind": "kl", "scale": 2.0, "name": f"/home/private/{odd[2]}"}
    write_dataset(
        "in", rows, 1, {picture: ("moments", "height", "width", "channel")}, model=model, classes=odd
    )
    assert hub("in").features["label"].names == odd
    _, header, body = re.split(r"^---\n", Path("x/README.md").read_text(), flags=re.M)
    assert list(yaml.safe_load(header)) == ["tags", "configs"] and "private" not in body
    tokens = MarkdownIt("commonmark").enable("table").parse(body)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert {name.replace("\n", "\\n") for name in odd} <= {child.content for child in inline}
    assert sum(token.type == "heading_open" for token in tokens) == 4
    (code,) = (token.content for token in tokens if token.type == "fence")
    assert picture in [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)]


def test_new_class_names_for_the_same_records_are_not_read_from_the_cache(hub):
    for classes in (["a", "b", "c"], ["d", "e", "f"]):
        write_latents(classes[0], latent_rows(), classes=classes)
        assert hub(classes[0]).features["label"].names == classes
        shutil.rmtree("x")


def test_class_names_follow_a_renamed_label(hub, cli):
    job = {"command": "encode", "settings": {"rename": ["label=animal"]}}
    rows = [{"animal": row.pop("label")} | row for row in latent_rows()]
    write_latents("in", rows, classes=["a", "b", "c"], job=job)
    assert hub("in").features["animal"].names == ["a", "b", "c"]
    assert "3 classes" in Path("x/README.md").read_text()
    shutil.rmtree("x")
    write_latents("two", [row | {"label": 7} for row in rows], classes=["d", "e", "f"], job=job)
    assert "animal or label" in cli("export", "--input=two", "--output=x", "--format=hub").err
    assert hub("two").features["label"] == datasets.Value("int64")


def test_the_cards_code_takes_one_view_for_a_picture_and_its_mask(hub, views):
    class Tensor(np.ndarray):
        byte = np.ndarray.view

        def movedim(self, source, destination):
            return np.moveaxis(self, source, destination)

    row = hub(views)[0]
    code = Path("x/README.md").read_text().split("```python")[1].split("```")[0]
    defined = {}
    exec(code[code.index("def ") :], defined)
    for view in (0, 1):
        pixels = defined["pixels"]({"image_codes": np.array(row["image_codes"]).view(Tensor)}, view)
        assert pixels[0].tolist() == row["mask"][view]


def test_row_groups_are_bounded_where_the_large_rows_come_together(cli, monkeypatch):
    monkeypatch.setattr("jaxenc.export.export._GROUP_BYTES", 400_000)
    rows = [row | {"file": bytes(300_000 * (n < 4))} for n, row in enumerate(latent_rows(40))]
    write_latents("in", rows)
    cli("export", "--input=in", "--output=x", "--format=hub")
    facts = pyarrow.parquet.read_metadata(next(Path("x/data").iterdir()))
    assert [facts.row_group(n).num_rows for n in range(facts.num_row_groups)] == [2, 2, 36]


def test_the_cards_code_batches_each_bucket_apart(hub):
    write_bucketed("in", [0, 1, 3, 0, 1, 0, 0, 1], 4)
    defined = {"rows": hub("in").with_format("numpy")}
    code = Path("x/README.md").read_text().split("```python")[1].split("```")[0]
    exec(code[code.index("def ") :], defined)
    batches = [np.stack([row["image_codes"] for row in batch]) for batch in defined["batches"](2)]
    assert sorted(map(np.shape, batches)) == [(1, 2, 2), (1, 3, 1), (2, 1, 3), (2, 1, 3), (2, 2, 2)]
    assert sorted(codes[0, 0] for batch in batches for codes in batch) == list(range(8))
