"""Lists of captions, `--caption_lines` and `--caption_template`, without a text model."""

import collections
import json
from pathlib import Path

import pytest
from making import column, png, write

import jaxenc
from jaxenc.errors import SampleError
from jaxenc.sources.sample import Sample
from jaxenc.transforms.captions import Captions
from jaxenc.transforms.fields import FieldView


def rewritten(columns, members=None, field="caption", **settings):
    view = FieldView(Sample("k", members or {}, columns), None)
    return Captions(field=field, **settings).rewritten(view).lookup(field)


@pytest.mark.parametrize(
    "data", [b"one\ntwo", b"one\r\ntwo\r\n", b"one\rtwo\r", b"\xef\xbb\xbf\n one \n \t\n\ntwo\n\n"]
)
def test_lines_are_the_same_however_the_file_was_saved(data):
    assert rewritten({}, {"txt": data}, lines=True) == ["one", "two"]


@pytest.mark.parametrize(
    ("columns", "settings", "wanted"),
    [
        ({"caption": "a {label} {0} }{"}, {"template": "sks, {caption}"}, "sks, a {label} {0} }{"),
        ({"Text": "a"}, {"template": "{{{text}}} {key}"}, "{a} k"),
        ({"caption": ["a", None, " ", 3]}, {"template": "sks {caption}"}, ["sks a", "sks 3"]),
        ({"caption": ["a\nb", "c"]}, {"template": "{caption}!", "lines": True}, ["a!", "b!", "c!"]),
        ({"caption": ["a", "b"]}, {"template": "a dog"}, ["a dog"]),
        ({}, {"template": "sks {caption}"}, "sks"),
        ({}, {"template": "sks, {caption}"}, "sks"),
        ({"caption": " "}, {"template": "{caption}, sks"}, "sks"),
        ({"caption": ""}, {"template": "sks, {caption}, {key}"}, "sks, k"),
        ({"caption": "\n"}, {"template": "sks, {caption}", "lines": True}, ["sks"]),
        ({"label": 1}, {"template": "a {label}", "classes": ["cat", "dog"]}, "a dog"),
        ({"label": 0}, {"template": "class {label}"}, "class 0"),
        ({"metadata": {"my artist": "X"}}, {"template": "by {my artist}"}, "by X"),
        ({"caption": "only"}, {"field": "captions"}, ["only"]),
        ({"caption": "[1, 2]"}, {}, "[1, 2]"),
    ],
)
def test_captions_are_rewritten(columns, settings, wanted):
    assert rewritten(columns, **settings) == wanted


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"artist": ""}, "it has no artist"),
        ({"artist": ["a"]}, "artist is a list"),
        ({"artist": "a", "caption": [{"raw": "a"}]}, "an entry of caption is a dict"),
    ],
)
def test_a_sample_that_cannot_fill_the_template_is_skipped(columns, reason):
    with pytest.raises(SampleError, match=reason):
        rewritten(columns, template="{caption} by {artist}")


@pytest.mark.parametrize(
    "template",
    [
        "{caption.upper}",
        "{caption[0]}",
        "{caption!r}",
        "{caption:>9}",
        "{}",
        "{0}",
        "a {",
        "} a",
        "",
        "{captoin}",
    ],
)
def test_a_template_takes_only_the_names_of_fields(pixels, template):
    write({"a.png": png(0), "a.txt": "a cat"}, "in")
    assert "--caption_template" in pixels("in", f"--caption_template={template}", exit=2)
    assert not Path("out").exists()


def test_a_class_prompt_needs_no_captions(encode):
    write({"cat/a.png": png(0), "dog/b.png": png(1)}, "in")
    records = encode("in", "--caption_template=a photo of a {label}", "--rename=caption=text")
    assert column(records, "text") == ["a photo of a cat", "a photo of a dog"]


def test_batches_draw_from_a_list_and_a_job_resumes_only_with_its_template(pixels):
    rows = [["a", None, "b"], "one", None, []]
    table = "\n".join(json.dumps({"image": "a.png", "caption": caption}) for caption in rows)
    write({"a.png": png(0), "rows.jsonl": table})
    pixels("rows.jsonl")
    batches = jaxenc.training_batches("out", 4, shuffle=False, epochs=20)
    assert set(collections.Counter(tuple(batch["caption"]) for batch in batches)) == {
        (first, "one", "", "") for first in "ab"
    }
    assert "--caption_template was not set" in pixels("rows.jsonl", "--caption_template=x", exit=2)


def test_rewrite_fills_a_class_prompt_anew_from_joined_fields(cli, encode):
    write({"a.png": png(0), "rows.csv": "image,id,breed\na.png,a,pug\n", "new.csv": "id,breed\na,collie\n"})
    encode("rows.csv", flag := "--caption_template=a {breed}")
    cli("rewrite", "--input=out", "--output=new", flag, "--join=new.csv")
    assert column(jaxenc.open_dataset("new"), "caption") == ["a collie"]


def test_rewrite_applies_a_template_once(cli, encode):
    write({"a.png": png(0), "a.txt": "x\ny", "b.png": png(1), "b.txt": "z"}, "in")
    write({"new.csv": "key,caption\nb,new\n"})
    encode("in")
    flag = "--caption_template=sks {caption}"
    cli("rewrite", "--input=out", "--output=once", flag, "--caption_lines")
    cli("rewrite", "--input=once", "--output=same", "--shard_size=1")
    cli("rewrite", "--input=same", "--output=joined", flag, "--join=new.csv")
    assert column(jaxenc.open_dataset("once"), "caption") == [["sks x", "sks y"], ["sks z"]]
    assert column(jaxenc.open_dataset("joined"), "caption") == [["sks x", "sks y"], "sks new"]
