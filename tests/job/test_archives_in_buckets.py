"""Divided tars, zips and flat folders in gs://, on the emulator."""

import zipfile

import pytest
from making import assert_same_records, captioned, column, tar_bytes, write
from test_object_storage import bucket, emulator  # noqa: F401 - Fixtures.

pytestmark = pytest.mark.slow
FLAGS = ("--crop=random", "--resize=24", "--shard_size=2")


def test_archives_and_folders_in_a_bucket_encode_as_they_do_on_disk(emulator, bucket, encode):  # noqa: F811
    members = captioned(range(5), 30)
    write({f"d/{name}": data for name, data in members.items()} | {"flat.tar": tar_bytes(members)})
    write(
        {"nested.tar": tar_bytes({"dog.tar": tar_bytes(members), "cat.tar": tar_bytes(captioned([7], 30))})}
    )
    with zipfile.ZipFile("x.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in members:
            archive.write(f"d/{name}", name)
    for name in ("flat.tar", "nested.tar", "x.zip", *(f"d/{name}" for name in members)):
        emulator.put_file(name, f"{bucket}/{name}")
    for name in ("flat.tar", "nested.tar", "x.zip", "d"):
        records = encode(f"{bucket}/{name}", *FLAGS)
        assert column(records, "caption")[:5] == [f"caption {n}" for n in range(5)]
        assert_same_records(records, encode(name, *FLAGS))
