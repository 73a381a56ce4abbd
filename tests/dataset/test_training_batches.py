"""`training_batches`, and the orders behind it."""

import itertools
import shutil

import grain
import numpy as np
import pytest
from making import ROOT, assert_same_records, noise, npy, png, write

import jaxenc
from jaxenc.cli.main import main
from jaxenc.dataset import files, order
from jaxenc.format import shards
from jaxenc.storage import streams


def take(path, count, size, **options):
    return list(itertools.islice(jaxenc.training_batches(path, size, **options), count))


def numbers(batches):
    return [int(key[-4:]) for batch in batches for key in batch["key"]]


@pytest.mark.parametrize("count", [1, 2, 3, 4096, 4097, 65_536, 65_537])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(order.permuted(i, count, 0) for i in range(count)) == list(range(count))


def test_a_large_shuffle_spreads_evenly():
    count = 10**10
    drawn = np.array([order.permuted(i, count, 0) for i in range(10_000)]) / count
    assert np.abs(np.histogram(drawn, 10, (0, 1))[0] - 1000).max() < 130
    assert abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 0.04


def test_each_epoch_has_every_record_in_an_order_from_the_seed(numbered):
    seen = numbers(take(numbered, 10, 24))
    assert sorted(seen[:120]) == sorted(seen[120:]) == list(range(120))
    assert seen[:120] != seen[120:]
    assert len({number // 10 for number in seen[:24]}) > 8
    assert numbers(take(numbered, 10, 24)) == seen != numbers(take(numbered, 10, 24, seed=-1))
    assert numbers(take(numbered, 99, 50, epochs=2)) == seen[:200]
    assert numbers(take(numbered, 99, 50, epochs=1, shuffle=False, drop_remainder=False)) == list(range(120))


def test_the_order_is_release_1s():
    batches = take(ROOT / "tests/stored/format_1/finished", 3, 4, seed=1)
    assert ["".join(batch["key"]) for batch in batches] == ["4207", "3525", "0374"]
    assert [order.permuted(i, 10**6, 3, 0) for i in (0, 1, 5000)] == [14126, 547781, 447224]


def test_hosts_take_disjoint_shares(numbered):
    def shares(**options):
        return [
            numbers(take(numbered, 99, 1, epochs=1, host_index=i, host_count=7, **options)) for i in range(7)
        ]

    even = shares()
    assert [len(share) for share in even] == [17] * 7
    assert len({number for share in even for number in share}) == 119
    assert sorted(number for share in shares(drop_remainder=False) for number in share) == list(range(120))


def test_more_shards_than_may_stay_open_are_read_in_runs(numbered, monkeypatch, tmp_path):
    wanted = numbers(take(numbered, 99, 7, epochs=2))
    opened, original = [], shards.open_reader
    monkeypatch.setattr(shards, "open_reader", lambda *given: opened.append(given) or original(*given))
    # A copy, since an earlier test's iterator may still be reading ahead in `numbered`.
    dataset = jaxenc.open_dataset(shutil.copytree(numbered, tmp_path / "own"))
    dataset.files.max_open = 2
    assert numbers(take(dataset, 99, 7, epochs=2)) == wanted
    assert 12 <= sum(name.startswith(str(tmp_path)) for name, _ in opened) <= 3 * 12


def test_codes_are_widened_and_varying_fields_padded(images):
    records = list(jaxenc.open_dataset(images))
    (batch,) = take(images, 1, 6, shuffle=False)
    assert (batch["image_codes"].dtype, records[0]["image_codes"].dtype) == (np.int32, np.uint16)
    np.testing.assert_array_equal(batch["image_codes"], [record["image_codes"] for record in records[:6]])
    assert batch["label"].tolist() == [0, 0, 0, 0, 1, 1]
    assert batch["caption"][:2].tolist() == ["caption é 0", ""]
    assert batch["metadata"][2] == {"n": 2}
    assert batch["extra_mask"].tolist() == [False, True] * 3
    assert batch["extra"][:, 0].tolist() == [0, 1, 0, 3, 0, 5]
    assert batch["caption_feat_mask"].sum(1).tolist() == [1, 2, 3] * 2
    for padded, mask, record in zip(batch["caption_feat"], batch["caption_feat_mask"], records, strict=False):
        np.testing.assert_array_equal(padded[mask], record["caption_feat"])
        assert not padded[~mask].any()
    fields = ["image_codes", "caption_feat"]
    (short,) = take(images, 1, 6, shuffle=False, flat=True, fields=fields, lengths={"caption_feat": 2})
    assert list(short) == [*fields, "caption_feat_mask"]
    np.testing.assert_array_equal(short["image_codes"], batch["image_codes"].reshape(6, 16))
    np.testing.assert_array_equal(short["caption_feat"], batch["caption_feat"][:, :2])


def test_a_mask_never_replaces_a_field(pixels):
    rows = {n: np.ones((1, 2 + n, 3), np.float32) for n in range(2)}
    for n, value in rows.items():
        write({f"{n}.png": png(n), f"{n}.text.npy": npy(value), f"{n}.text_mask.npy": npy(np.array(7))}, "in")
    pixels("in")
    (batch,) = take("out", 1, 2, shuffle=False, lengths={"text": 4})
    assert batch["text"].shape == (2, 1, 4, 3)
    assert batch["text_mask"].tolist() == [7, 7]
    assert batch["text_mask_"].sum(1).tolist() == [2, 3]


def test_one_view_is_drawn_for_a_picture_and_its_mask(views):
    (batch,) = take(views, 1, 40)
    mirrored = []
    for key, picture, mask in zip(batch["key"], batch["image_codes"], batch["mask"], strict=True):
        original = noise(int(key), 8, 8)
        mirrored.append(not np.array_equal(picture, original))
        np.testing.assert_array_equal(picture, original[:, ::-1] if mirrored[-1] else original)
        np.testing.assert_array_equal(mask, picture[..., 0])
    assert 10 < sum(mirrored) < 30


def test_a_clip_gives_a_random_run_of_frames(clips):
    whole = {record["key"]: record["video_codes"] for record in jaxenc.open_dataset(clips)}
    (batch,) = take(clips, 1, 90, lengths={"video_codes": 3})
    starts = set()
    for key, run, mask in zip(batch["key"], batch["video_codes"], batch["video_codes_mask"], strict=True):
        (start,) = (at for at in range(6) if np.array_equal(whole[key][at : at + 3], run[mask]))
        starts.add((key, start, mask.sum()))
    assert starts == {("2", 0, 2), ("4", 0, 3), ("4", 1, 3), *(("6", at, 3) for at in range(4))}
    assert take(clips, 1, 2, flat=True)[0]["video_codes"].shape == (2, 6, 16)


def test_moments_are_sampled_and_scaled(moments):
    stored = jaxenc.open_dataset(moments)[0]["image_moments"]
    options = {"shuffle": False, "host_index": 0, "host_count": 3, "fields": "image_latents"}
    (plain,) = take(moments, 1, 3000, scale=1.0, shift=0.0, **options)
    (scaled,) = take(moments, 1, 3000, flat=True, **options)
    latents = plain["image_latents"]
    assert (latents.shape, latents.dtype) == ((3000, 4, 4, 6), np.float32)
    wanted = (latents.reshape(3000, 16, 6) - 0.1159) * 0.3611
    np.testing.assert_allclose(scaled["image_latents"], wanted, atol=1e-6)
    mean, variance = stored[..., :6], np.exp(stored[..., 6:])
    spread = np.sqrt(variance.mean(0) + mean.var(0))  # Of an even mixture of the two views.
    assert np.abs((latents.mean(0) - mean.mean(0)) / spread).max() < 0.1
    np.testing.assert_allclose(latents.std(0), spread, rtol=0.1)


def test_the_position_is_saved_and_restored_with_orbax(moments, tmp_path):
    import orbax.checkpoint as ocp

    first, second = (iter(jaxenc.training_batches(moments, 2, seed=3)) for _ in range(2))
    for _ in range(5):
        next(first)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=grain.checkpoint.CheckpointSave(first))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.restore(5, args=grain.checkpoint.CheckpointRestore(second))
    assert_same_records(itertools.islice(second, 4), itertools.islice(first, 4))


@pytest.mark.parametrize(
    ("size", "options", "cause"),
    [
        (0, {}, "batch_size must be positive"),
        (13, {"epochs": 1}, "12 records don't fill a batch of 13"),
        (1, {"host_index": 0}, "give both"),
        (1, {"host_index": 0, "host_count": 13}, "too few for 13 hosts"),
        (1, {"fields": ["labels"]}, "no field 'labels'"),
        (1, {"lengths": {"image_codes": 2}}, "for a clip or an array"),
        (1, {"lengths": {"caption": 2}}, "for a clip or an array"),
        (1, {"lengths": {"caption_feat": 0}}, "must be positive"),
    ],
)
def test_a_wrong_request_is_refused_at_once(images, size, options, cause):
    with pytest.raises(ValueError, match=cause):
        jaxenc.training_batches(images, size, **options)


def test_remote_data_is_shuffled_by_shard_and_then_in_a_window(numbered, bucket, monkeypatch, capfd):
    for path in numbered.iterdir():
        if path.is_file():
            bucket.put_file(str(path), f"bucket/codes/{path.name}")
    opened, original = [], streams.open_stream
    monkeypatch.setattr(
        streams, "open_stream", lambda url, access: opened.append(url) or original(url, access)
    )
    monkeypatch.setattr(files, "_WINDOW_BYTES", 0)
    seen = numbers(take("gs://bucket/codes", 99, 6, epochs=1))
    assert sorted(seen) == list(range(120))
    assert len(opened) == 12
    windows = [sorted({number // 10 for number in seen[at : at + 40]}) for at in (0, 40, 80)]
    assert [len(window) for window in windows] == [4, 4, 4]
    assert windows[0] != [0, 1, 2, 3]
    assert len({number // 10 for number in seen[:10]}) > 2
    shares = (take("gs://bucket/codes", 99, 6, epochs=1, host_index=i, host_count=5) for i in range(5))
    assert sorted(number for share in shares for number in numbers(share)) == list(range(120))
    assert main(["decode", "--input=gs://bucket/codes", "--output=gs://bucket/png", "--limit=1"]) == 0
    assert bucket.ls("bucket/png") == ["bucket/png/000000.png"]
    assert main(["export", f"--input={numbered}", "--output=gs://absent/x", "--format=npy"]) == 2
    assert "no such bucket" in capfd.readouterr().err
