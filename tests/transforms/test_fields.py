import json

import numpy as np
import pytest
from making import captioned, column, npy, png, tar_bytes, write

from jaxenc import text
from jaxenc.format import records
from jaxenc.transforms import byt5


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_captions_as_editors_save_them(encode, encoding):
    caption = " it\u2019s a café\r\nreally "
    write({"d/a.png": png(0), "d/a.txt": f"{caption}\r\n\r\n".encode(encoding)})
    flags = [] if encoding.startswith("utf-8") else [f"--text_encoding={encoding}"]
    assert encode("d", *flags)[0]["caption"] == caption


def test_keep_drop_rename_and_json_keys(encode, pixels):
    members = {"k.png": png(0), "k.txt": "x", "k.json": '{"a": 1, "b": 2}', "k.url": "u", "k.bad.json": "{"}
    write({"x.tar": tar_bytes(members)})
    (record,) = encode(
        "x.tar", "--drop=bad", "--rename=caption=text,image=source", "--json_keys=b,c", "--record_shard"
    )
    assert record.pop("source_codes").shape == (16, 16, 3)
    assert record == {"key": "k", "text": "x", "metadata": {"b": 2}, "url": "u", "source_shard": "x.tar"}
    assert set(encode("x.tar", "--keep=url")[0]) == {"key", "url", "image_codes"}


def test_a_name_that_no_sample_has_is_a_warning(pixels):
    write(captioned([0]), "d")
    assert "no field 'captoin'" in pixels("d", "--keep=captoin")
    assert "no effect on image_codes" in pixels("d", "--drop=image_codes", "--output=dropped")


def test_clashing_names_lose_nothing(encode):
    write(
        {"x.tar": tar_bytes({"k.png": png(0), "k.caption.txt": "long", "k.txt": "short", "k.key.txt": "own"})}
    )
    (record,) = encode("x.tar")
    assert (record["key"], record["caption"], record["caption_txt"], record["key_txt"]) == (
        "k",
        "short",
        "long",
        "own",
    )


def test_unreadable_fields_skip_their_sample(encode, status):
    bad = {
        "json": "{",
        "cls": "cat",
        "o.npy": npy(np.array([print], object)),
        "n.npy": npy(np.array([np.nan])),
    }
    bad["deep.json"] = "[" * 10_000 + "]" * 10_000
    members = captioned(range(6))
    for number, (name, content) in enumerate(bad.items()):
        members |= {f"bad{number}.png": png(0), f"bad{number}.{name}": content}
    write({"x.tar": tar_bytes(members)})
    assert len(encode("x.tar")) == 6
    assert column(status()["skipped_samples"], "key") == [f"bad{number}" for number in range(5)]


def test_raw_bytes_take_their_shape_from_a_sibling(encode, status):
    embedding, members = np.arange(6, dtype=np.float32), {}
    for key, dims in zip("abc", ([2, 3], [6], [4, 4]), strict=True):
        members |= {
            f"{key}.png": png(0),
            f"{key}.e.bytes": embedding.tobytes(),
            f"{key}.dims.json": json.dumps(dims),
        }
    write({"x.tar": tar_bytes(members)})
    found = encode("x.tar", "--raw_arrays=e:float32:dims")
    assert [record["e"].tolist() for record in found] == [[[0, 1, 2], [3, 4, 5]], list(range(6))]
    assert "shape [4, 4]" in status()["skipped_samples"][0]["reason"]


@pytest.mark.parametrize(
    ("text", "ids"),  # From transformers 5.27's ByT5Tokenizer, with max_length=8, truncation and padding.
    [
        ("", [1, 0, 0, 0, 0, 0, 0, 0]),
        (" a\n", [35, 100, 13, 1, 0, 0, 0, 0]),
        ("abcdef猫", [100, 101, 102, 103, 104, 105, 234, 1]),
        ("a </s> b", [100, 1, 101, 1, 0, 0, 0, 0]),
        ("ab</s>", [100, 101, 1, 0, 0, 0, 0, 0]),
        ("<pad> <extra_id_3> <unk>", [0, 262, 2, 1, 0, 0, 0, 0]),
        ("a <extra_id_0> b", [100, 35, 259, 35, 101, 1, 0, 0]),
    ],
)
def test_byt5_ids(text, ids):
    assert byt5.input_ids(text, 8).tolist() == ids


def test_values_survive_the_wire_format():
    values = {
        "text": "猫\0",
        "int": -(2**63),
        "float": 0.1,
        "huge": 1e300,
        "bool": False,
        "bytes": b"",
        "json": {"a": [1]},
    }
    arrays = {
        "big-endian": np.arange(3, dtype=">u2"),
        "empty": np.zeros((0, 2)),
        "scalar": np.array(2, np.float16),
    }
    found = records.parse(records.serialize(values | arrays | {"absent": None})[0])
    assert {name: found.pop(name) for name in values} == values
    np.testing.assert_equal(found, arrays)


@pytest.mark.parametrize(("encoding", "wanted"), [("utf-8", "café"), ("cp1252", r"caf\xe9")])
def test_a_file_name_reads_the_same_in_an_ascii_locale(encoding, wanted):
    assert text.from_file_name("café".encode(encoding).decode("ascii", "surrogateescape")) == wanted
