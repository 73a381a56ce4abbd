"""Rows that list several stretches of a video, each with its caption."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import clip, column, shard_bytes, tar_bytes, write

TIMES = [["0:00:00.300", "0:00:01.000"], ["0:00:01.500", "0:00:02.066"]]
CAPTIONS = ["A dog's ball, red.", 'It says "hi".']
ROW = {"video": "a.mkv", "timestamp": TIMES, "caption": CAPTIONS, "matching_score": [0.47, 0.41]}
FLAGS = ("--clip_times=timestamp", "--frames=2")


@pytest.fixture(autouse=True)
def video(cli):
    write({"a.mkv": (data := clip(range(30), 16))})
    return data


def write_csv(*rows):
    """The csv module writes a list as Python prints it, and so does Panda-70M."""
    with open("in.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def frames(records):
    return [record["video_codes"][:, 0, 0, 0].tolist() for record in records]


def test_each_stretch_gives_a_record_however_the_lists_are_written(encode, video):
    write_csv(ROW)
    pq.write_table(pa.Table.from_pylist([ROW | {"timestamp": [[0.3, 1], [1.5, 2.066]]}]), "in.parquet")
    write({"in.jsonl": json.dumps(ROW), "in.tar": tar_bytes({"a.mkv": video, "a.json": json.dumps(ROW)})})
    write({"two.jsonl": json.dumps({"video": "a.mkv", "from": [0.3, 1.5], "to": [1, 2], "text": CAPTIONS})})
    for input, *flags in (
        ["in.csv"],
        ["in.parquet"],
        ["in.jsonl"],
        ["in.tar"],
        ["two.jsonl", "--clip_times=from,to"],
    ):
        records = encode(input, *FLAGS, *flags)
        assert frames(records) == [[3, 4], [15, 16]] and column(records, "caption") == CAPTIONS
        assert [key[-2:] for key in column(records, "key")] == ["_0", "_1"]


def test_filters_clips_and_other_lists(encode):
    write_csv(ROW | {"tags": ["dog", "ball"]})
    records = encode("in.csv", *FLAGS, "--where=matching_score > 0.45", "--clips=all")
    assert frames(records) == [[3, 4], [5, 6], [7, 8]]
    assert {(record["matching_score"], record["tags"]) for record in records} == {(0.47, "['dog', 'ball']")}


def test_a_bad_stretch_is_skipped_alone_and_a_bad_row_whole(encode, status):
    bad = [
        {"timestamp": [["0:00:09", "0:00:10"], TIMES[1]]},
        {"timestamp": [TIMES[0], None]},
        {"caption": CAPTIONS[:1]},
        {"caption": str(CAPTIONS)[:-3]},
        {"timestamp": str(TIMES)[:-1]},
        {"timestamp": []},
    ]
    shared = [{"caption": "[Music] A dog."}, {"timestamp": TIMES[1], "caption": "One."}]
    write_csv(*(ROW | changed for changed in bad + shared))
    records = encode("in.csv", *FLAGS, "--max_loss=1")
    assert column(records, "caption") == [*CAPTIONS[::-1], "[Music] A dog.", "[Music] A dog.", "One."]
    assert frames(records)[-1] == [15, 16] and status()["skipped"] == 6
    reasons = ("no frames in the row's", "[start, end]", "an entry for each", "as a list", "an empty list")
    assert all(reason in str(status()) for reason in reasons)


def test_a_list_of_stretches_is_refused_without_the_flag(pixels):
    write_csv(ROW)
    assert "--clip_times=timestamp" in pixels("in.csv", "--frames=2", exit=2)


def test_reuse_and_resuming_go_by_the_stretch(pixels, status):
    write_csv(ROW)
    pixels("in.csv", *FLAGS)
    write_csv(ROW)
    assert "to do: 0" in pixels("in.csv", *FLAGS)
    write_csv(ROW | {"timestamp": [TIMES[1], ["0:00:02.100", "0:00:02.900"]]})
    pixels("in.csv", *FLAGS, exit=2)
    pixels("in.csv", *FLAGS, "--output=new", "--reuse=out")
    pixels("in.csv", *FLAGS, "--output=fresh")
    assert shard_bytes("new") == shard_bytes("fresh") and status("new")["reused"] == 1
