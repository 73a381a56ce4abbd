"""`training_batches` with buckets, and with several datasets."""

import collections
import itertools
import json
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
from made_up import SIZES, write_bucketed, write_dataset
from making import assert_same_records

import jaxenc
from jaxenc.dataset import bucket_stream, files
from jaxenc.dataset.order import Interleaving
from jaxenc.dataset.stream import Split
from jaxenc.format import shards
from jaxenc.storage import streams

COUNTS = {0: 101, 1: 250, 3: 42, 4: 7}  # Bucket 2 is empty.
BUCKETS = np.random.default_rng(0).permutation(np.repeat(list(COUNTS), list(COUNTS.values()))).tolist()
ALL = list(range(len(BUCKETS)))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_bucketed(tmp_path_factory.mktemp("buckets") / "codes", BUCKETS, 10)


@pytest.fixture(params=["local", "large", "remote"])
def dataset(request, path, monkeypatch):
    """Each of the three ways in which a dataset is shuffled and read."""
    opened = jaxenc.open_dataset(path)
    if request.param == "large":
        monkeypatch.setattr(bucket_stream, "_REMEMBERED_ROWS", 200)
    if request.param == "remote":
        monkeypatch.setattr(bucket_stream, "_SPARE_SPOOL_BYTES", 0)
        opened.files.window, opened.files.max_open = 4, 8
    return opened


def batches(dataset, size, host=0, hosts=1, count=None, **options):
    made = jaxenc.training_batches(dataset, size, host_index=host, host_count=hosts, **options)
    return list(itertools.islice(made, count))


def numbers(found):
    return [int(key) for batch in found for key in batch["key"]]


def shapes(found):
    return [batch["image_codes"].shape[1:] for batch in found]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("size", "hosts"), [(8, 1), (3, 4), (5, 9)])
def test_hosts_agree_on_shapes_and_share_every_record_once(dataset, size, hosts, shuffle):
    options = {"epochs": 2, "drop_remainder": False, "shuffle": shuffle}
    runs = [batches(dataset, size, host, hosts, **options) for host in range(hosts)]
    assert all(shapes(run) == shapes(runs[0]) for run in runs)
    half = len(runs[0]) // 2
    first, second = (numbers(b for run in runs for b in run[start : start + half]) for start in (0, half))
    assert sorted(first) == sorted(second) == ALL
    assert (first != second) == shuffle
    for batch in itertools.chain(*runs):
        for key, codes in zip(batch["key"], batch["image_codes"], strict=True):
            wanted = np.full(np.array(SIZES[BUCKETS[int(key)]]) // 2, int(key), np.int32)
            np.testing.assert_array_equal(codes, wanted, strict=True)


@pytest.mark.parametrize("shuffle", [True, False])
def test_only_each_buckets_remainder_is_dropped_and_it_varies(dataset, shuffle):
    runs = [batches(dataset, 3, host, 2, epochs=4, shuffle=shuffle) for host in range(2)]
    assert {len(batch["key"]) for run in runs for batch in run} == {3}
    assert shapes(runs[0]) == shapes(runs[1])
    steps, left_out = len(runs[0]) // 4, []
    for epoch in range(4):
        seen = numbers(batch for run in runs for batch in run[epoch * steps : (epoch + 1) * steps])
        assert len(set(seen)) == len(seen)
        left_out.append(set(ALL) - set(seen))
        assert collections.Counter(BUCKETS[n] for n in left_out[-1]) == {0: 5, 1: 4, 4: 1}
    assert not set.intersection(*left_out)


def test_buckets_and_shards_are_mixed_by_the_seed(dataset):
    found = batches(dataset, 5, count=20)
    assert len(set(shapes(found))) >= 3
    assert len({number // 10 for number in numbers(found[:4])}) >= 4
    assert numbers(found) == numbers(batches(dataset, 5, count=20))
    assert numbers(found) != numbers(batches(dataset, 5, count=20, seed=1))


def test_any_position_is_restored_in_another_process(dataset):
    made = jaxenc.training_batches(dataset, 7, seed=3)
    running, states, seen = iter(made), [], []
    for _ in range(70):
        states.append(running.get_state())
        seen.append(next(running))
    if not dataset.files.window:  # A pickled dataset would forget that this test made it look remote.
        made = pickle.loads(pickle.dumps(made))
    again = iter(made)
    for step in (50, 3, 60):
        again.set_state(states[step])
        assert_same_records(itertools.islice(again, 10), seen[step : step + 10])


@pytest.mark.parametrize(("size", "hosts"), [(25, 2), (9, 1), (1, 8), (300, 1)])
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_bucket_smaller_than_a_batch_fills_it_with_repeats(dataset, size, hosts, shuffle):
    each = [batches(dataset, size, host, hosts, epochs=2, shuffle=shuffle) for host in range(hosts)]
    steps = [numbers(step) for step in zip(*each, strict=True)]
    assert {len(step) for step in steps} == {size * hosts}
    assert all(len({BUCKETS[number] for number in step}) == 1 for step in steps)
    for bucket in (bucket for bucket, count in COUNTS.items() if count < size * hosts):
        own = [collections.Counter(step) for step in steps if BUCKETS[step[0]] == bucket]
        assert [len(counts) for counts in own] == [COUNTS[bucket]] * 2
        assert all(max(counts.values()) - min(counts.values()) <= 1 for counts in own)
    restored = iter(jaxenc.training_batches(dataset, size, host_index=0, host_count=hosts, shuffle=shuffle))
    next(restored)
    state = restored.get_state()
    next(restored)
    restored.set_state(state)
    assert_same_records(itertools.islice(restored, len(steps) - 1), each[0][1:])


def test_more_shards_than_may_stay_open_are_read_in_runs(path, monkeypatch, tmp_path):
    wanted = numbers(batches(path, 7, epochs=1))
    opened, original = [], shards.open_reader
    monkeypatch.setattr(shards, "open_reader", lambda *given: opened.append(given) or original(*given))
    # A copy, since an earlier test's iterator may still be reading ahead in `path`.
    dataset = jaxenc.open_dataset(shutil.copytree(path, tmp_path / "own"))
    dataset.files.max_open = 2
    assert numbers(batches(dataset, 7, epochs=1)) == wanted
    assert sum(name.startswith(str(tmp_path)) for name, _ in opened) == 40


def test_a_remote_shard_is_downloaded_about_once_even_for_a_rare_bucket(path, bucket, monkeypatch):
    for file in path.rglob("*"):
        if file.is_file():
            bucket.put_file(str(file), f"bucket/codes/{file.relative_to(path)}")
    opened, original = [], streams.local_path
    monkeypatch.setattr(streams, "local_path", lambda url, *rest: opened.append(url) or original(url, *rest))
    monkeypatch.setattr(files, "_WINDOW_BYTES", 0)
    assert sorted(numbers(batches("gs://bucket/codes", 4, epochs=1, drop_remainder=False))) == ALL
    assert sum(url.startswith("gs://") for url in opened) == 40


def test_a_billion_records_take_little_memory(path):
    dataset = jaxenc.open_dataset(path)
    shard = {"written": 50_000, "bytes": 1 << 25, "buckets": [1250] * 40}
    sizes = [{"size": [8, 8 * n], "count": 25_000_000} for n in range(1, 41)]
    huge = files.DatasetFiles(
        dataset.files.store, dataset.manifest | {"shards": [shard] * 20_000, "buckets": sizes}
    )
    rows = np.rec.fromarrays([np.arange(50_000, dtype=np.uint16) % 40], names="bucket")
    huge.index = lambda number: rows
    tracemalloc.start()
    try:
        stream = bucket_stream.BucketStream(huge, Split(8, 1, 2, True), 0)
        found = [stream.record_numbers(step) for step in range(10**9, 10**9 + 20)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50e6
    assert stream.batches_an_epoch == 10**9 // 16
    assert all(sizes[number % 40]["size"] == list(size) for size, drawn in found for number in drawn)


@pytest.mark.parametrize("options", [{"salt": 0}, {"salt": None}, {"salt": 0, "in_step": 3000}])
def test_an_interleaving_gives_each_sources_batches_in_order_and_evenly(options):
    counts = [1500, 0, 1, 37, 900]
    steps = Interleaving(counts, **options)
    for cycle in range(2):
        given = np.zeros(5, int)
        for place in range(steps.length):
            found, source, taken = steps.at(cycle * steps.length + place)
            assert (found, taken.tolist()) == (cycle, given.tolist())
            given[source] += 1
            assert abs(given[0] - place * 1500 / steps.length) < 30
        assert given.tolist() == counts


def test_an_index_that_disagrees_with_the_manifest_is_refused(tmp_path):
    path = write_bucketed(tmp_path / "codes", [0, 0, 1, 1, 1, 0], 3)
    manifest = json.loads((path / "manifest.json").read_text())
    one, other = manifest["shards"]
    one["index"], other["index"] = other["index"], one["index"]
    (path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(OSError, match="its index and the manifest differ"):
        batches(path, 1, epochs=1)


@pytest.fixture
def square(tmp_path):
    rows = [{"key": str(n), "image_codes": np.full((5, 5), n, np.uint16)} for n in range(1000, 1040)]
    return write_dataset(tmp_path / "square", rows, 20, {"image_codes": ("codes", "height", "width")})


def test_several_datasets_give_every_record_once(path, square):
    runs = [batches([path, square], 4, host, 3, epochs=1, drop_remainder=False) for host in range(3)]
    assert shapes(runs[0]) == shapes(runs[1]) == shapes(runs[2])
    assert sorted(numbers(itertools.chain(*runs))) == [*ALL, *range(1000, 1040)]
    assert_same_records(batches([square], 3, count=20, weights=[2]), batches(square, 3, count=20))


def test_weights_set_the_shares_and_each_dataset_keeps_its_own_epochs(path, square):
    runs = [batches([path, square], 2, host, 2, 1000, weights=[1, 3]) for host in range(2)]
    assert shapes(runs[0]) == shapes(runs[1])
    assert abs(shapes(runs[0]).count((5, 5)) - 750) < 15
    small = [n for n in numbers(itertools.chain(*zip(*runs, strict=True))) if n >= 1000]
    assert sorted(small[:40]) == sorted(small[40:80]) == list(range(1000, 1040))
    limited = numbers(batches([path, square], 4, weights=[1, 1], epochs=2))
    assert sorted(n for n in limited if n >= 1000) == sorted(2 * list(range(1000, 1040)))
    assert max(numbers(batches([path, square], 4, count=300, weights=[1, 0]))) < 1000


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, float("inf")], 3])
def test_wrong_weights_are_refused(path, square, weights):
    with pytest.raises(ValueError, match="one for each dataset"):
        jaxenc.training_batches([path, square], 1, weights=weights)


@pytest.mark.parametrize(
    ("model", "cause"),
    [({"weights_hash": "2"}, "different weights"), ({"pixel_range": "unit"}, "pixel ranges")],
)
def test_datasets_of_different_tokenizers_are_refused(path, tmp_path, model, cause):
    other = write_bucketed(tmp_path / "other", [0], 1, model=model)
    with pytest.raises(ValueError, match=f"other can't be mixed: .*{cause}"):
        jaxenc.training_batches([path, other], 1)


def test_stills_mix_with_clips_but_not_labels_of_other_classes(tmp_path):
    def made(name, axes, classes):
        rows = [{"key": name, "label": 0, f"{name}_codes": np.ones((3,) * len(axes), np.uint8)}]
        return write_dataset(tmp_path / name, rows, 1, {f"{name}_codes": ("codes", *axes)}, classes=classes)

    both = [made("image", ("height", "width"), ["cat"]), made("video", ("time", "height", "width"), ["dog"])]
    with pytest.raises(ValueError, match="different classes"):
        batches(both, 1)
    with pytest.raises(ValueError, match="no field 'video_codes'"):
        batches(both, 1, fields=["video_codes"])
    options = {"fields": ["image_codes", "video_codes"], "lengths": {"video_codes": 2}, "shuffle": False}
    still, clip = batches(both, 1, epochs=1, **options)
    assert (still["image_codes"].shape, clip["video_codes"].shape) == ((1, 3, 3), (1, 2, 3, 3))
