"""What `training_batches` makes of normalised latents, causal clips, geometry and text embeddings."""

import numpy as np
import pyarrow.parquet
import pytest
from made_up import SIZES, write_dataset, write_stacked_text

import jaxenc

GRID = ("height", "width", "channel")


def first(dataset, size, **options):
    return next(iter(jaxenc.training_batches(dataset, size, host_index=0, host_count=1, **options)))


def certain(mean, dtype=np.float32):
    """Moments whose samples are their mean."""
    return np.concatenate([mean, np.full_like(mean, -60)], -1).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_statistics_by_channel_and_place_are_applied_before_flattening(tmp_path, dtype):
    z = np.arange(16.0).reshape(2, 4, 2)
    mean, std = np.arange(8.0), np.arange(1.0, 9.0)
    model = {"kind": "kl", "latents_mean": list(mean), "latents_std": list(std), "latents_patch": [2, 2]}
    rows, roles = [{"key": "a", "image_moments": certain(z, dtype)}], {"image_moments": ("moments", *GRID)}
    path = write_dataset(tmp_path / "codes", rows, 1, roles, model=model)
    wanted = np.zeros(z.shape)
    for y, x, c in np.ndindex(z.shape):
        place = 4 * c + 2 * (y % 2) + x % 2
        wanted[y, x, c] = (z[y, x, c] - mean[place]) / std[place]
    latents = first(path, 1)["image_latents"]
    assert latents.dtype == np.float32
    np.testing.assert_allclose(latents[0], wanted, atol=1e-5)
    np.testing.assert_array_equal(first(path, 1, flat=True)["image_latents"], latents.reshape(1, 8, 2))
    np.testing.assert_allclose(first(path, 1, scale=1.0)["image_latents"][0], z, atol=1e-5)
    other = write_dataset(tmp_path / "other", rows, 1, roles, model={"kind": "kl", "scale": 0.5})
    with pytest.raises(ValueError, match="scale latents differently"):
        first([path, other], 1)


def test_a_causal_clip_is_cut_from_its_start_unless_asked(tmp_path):
    rows = [{"key": "a", "video_moments": certain(np.arange(5.0).reshape(5, 1, 1, 1))}]
    model = {"kind": "kl", "scale": 1.0, "causal": True, "time_stride": 4}
    path = write_dataset(
        tmp_path / "codes", rows, 1, {"video_moments": ("moments", "time", *GRID)}, model=model
    )

    def starts(**options):
        latents = first(path, 60, lengths={"video_latents": 2}, **options)["video_latents"]
        return set(latents[:, 0].round().ravel())

    assert starts() == starts(clip_start="first") == {0}
    assert starts(clip_start="random") == {0, 1, 2, 3}


def test_a_bucket_gives_its_shape_to_absent_fields_and_a_view_its_geometry(tmp_path):
    rows = []
    for n, (height, width) in enumerate(SIZES[:2] * 20):
        codes = np.arange(2, dtype=np.uint8).reshape(2, 1, 1, 1) * np.ones(
            (1 + n % 3, height // 2, width // 2), np.uint8
        )
        rows.append({"key": str(n), "video_codes": codes, "flipped": np.array([False, True])})
        rows[-1] |= {
            "original_size": np.array([n, 9]),
            "mask": np.ones((2, height, width)) if n == 0 else None,
        }
    roles = {
        "video_codes": ("codes", "view", "time", "height", "width"),
        "mask": ("mask", "view", "height", "width"),
        "flipped": ("geometry", "view"),
        "original_size": ("geometry", ""),
    }
    path = write_dataset(tmp_path / "codes", rows, 40, roles, buckets=[0, 1] * 20, model={"view_shape": [2]})
    found = jaxenc.training_batches(path, 20, epochs=1, shuffle=False, host_index=0, host_count=1)
    for batch, (height, width) in zip(found, SIZES[:2], strict=True):
        assert batch["video_codes"].shape == (20, 3, height // 2, width // 2)
        assert batch["mask"].shape == (20, height, width)
        assert batch["video_codes_mask"].sum(1).tolist() == [1 + int(key) % 3 for key in batch["key"]]
        assert batch["flipped"].tolist() == batch["video_codes"][:, 0, 0, 0].tolist()
        assert 0 < batch["flipped"].sum() < 20
        assert batch["original_size"].tolist() == [[int(key), 9] for key in batch["key"]]


def test_a_spatial_feature_has_its_buckets_shape_on_every_host(tmp_path):
    rows = [{"key": str(n), "patches": np.ones((*SIZES[n], 3), np.float16)} for n in range(2)]
    path = write_dataset(tmp_path / "codes", rows, 1, {"patches": ("feature", "", "", "")}, buckets=[0, 1])
    options = {"epochs": 1, "shuffle": False, "drop_remainder": False, "host_count": 2}
    for host in range(2):  # Host 0's batches are empty.
        found = list(jaxenc.training_batches(path, 1, host_index=host, **options))
        assert [batch["patches"].shape for batch in found] == [(host, 2, 6, 3), (host, 4, 4, 3)]
        assert set(found[0]) == {"key", "patches"}


def test_a_scale_alone_does_not_let_different_shifts_mix(tmp_path):
    rows = [{"key": "a", "image_moments": certain(np.ones((1, 1, 1)))}]
    roles = {"image_moments": ("moments", *GRID)}
    none, zero, half = (
        write_dataset(
            tmp_path / str(n), rows, 1, roles, model={"kind": "kl", "scale": n + 1.0, "shift": shift}
        )
        for n, shift in enumerate((None, 0.0, 0.5))
    )
    with pytest.raises(ValueError, match="scale latents differently"):
        first([zero, half], 1, scale=2.0)
    assert first([none, zero], 1, scale=2.0)["image_latents"].item() == pytest.approx(2)
    assert first([zero, half], 1, scale=2.0, shift=0.25)["image_latents"].item() == pytest.approx(1.5)


def with_text(folder, tokens, weights_hash="1", **padding):
    """Record `n` holds the value `n + 1`, and the empty caption -1."""
    rows = [
        {
            "key": str(n),
            "text": np.full((count, 3), n + 1, np.float16),
            "pooled": np.full(2, n + 1, np.float16),
        }
        for n, count in enumerate(tokens)
    ]
    fields = {"caption_embedding": {"length": 6} | padding, "caption_pooled": {"length": None}}
    return write_dataset(
        folder,
        rows,
        9,
        {"text": ("embedding", "token", "channel"), "pooled": ("embedding", "channel")},
        constants={"text": -np.ones((min(tokens), 3), np.float16), "pooled": -np.ones(2, np.float16)},
        text_model={"weights_hash": weights_hash, "fields": fields},
    )


@pytest.mark.parametrize("tokens", [(1, 4), (2, 2)])
@pytest.mark.parametrize("needs_mask", [True, False])
def test_embeddings_are_padded_to_the_pipelines_length(tmp_path, tokens, needs_mask):
    path = with_text(tmp_path / "codes", tokens, pads_with_zeros=True, needs_mask=needs_mask)
    batch = first(path, 2, shuffle=False)
    real = np.arange(6) < np.array(tokens)[:, None]
    np.testing.assert_array_equal(batch["text"], (real * [[1], [2]])[..., None].repeat(3, -1))
    assert set(batch) == {"key", "text", "pooled"} | ({"text_mask"} if needs_mask else set())
    np.testing.assert_array_equal(batch.get("text_mask", real), real)
    assert first(path, 2, lengths={"text": 3})["text"].shape == (2, 3, 3)


def test_embeddings_whose_padding_matters_are_never_padded_with_zeros(tmp_path):
    path = with_text(tmp_path / "codes", (6, 6), pads_with_zeros=False, needs_mask=False)
    batch = first(path, 2)
    assert batch["text"].all() and "text_mask" not in batch
    with pytest.raises(ValueError, match="doesn't pad with zeros"):
        first(path, 2, lengths={"text": 7})


def test_caption_dropout_swaps_the_embedding_its_mask_and_the_pooled_one_together(tmp_path):
    path = with_text(tmp_path / "codes", (1, 3, 4), pads_with_zeros=True, needs_mask=True)
    plain, batch = first(path, 2000), first(path, 2000, caption_dropout=0.1)
    dropped = batch.pop("caption_dropped")
    assert 150 < dropped.sum() < 250
    np.testing.assert_equal(
        {n: v[~dropped] for n, v in batch.items()}, {n: v[~dropped] for n, v in plain.items()}
    )
    assert (batch["pooled"][dropped] == -1).all()
    assert (batch["text"][dropped, :, 0] == [-1, 0, 0, 0, 0, 0]).all()
    assert (batch["text_mask"][dropped].sum(1) == 1).all()
    assert first(path, 50, caption_dropout=1)["caption_dropped"].all()


def test_an_export_has_the_empty_captions_embeddings_out_of_a_clients_way(tmp_path, cli):
    path = with_text(tmp_path / "codes", (1, 2), pads_with_zeros=True, needs_mask=True)
    said = cli("export", f"--input={path}", "--output=x", "--format=parquet", "--rename=pooled=vector").err
    assert ".constants/text.npy" in said
    assert (np.load("x/.constants/text.npy").shape, np.load("x/.constants/vector.npy").tolist()) == (
        (1, 3),
        [-1, -1],
    )
    assert pyarrow.parquet.read_table("x")["key"].to_pylist() == ["0", "1"]


def test_wrong_requests_about_text_are_refused(tmp_path, numbered):
    path, other = (with_text(tmp_path / n, (1,), n, pads_with_zeros=True, needs_mask=True) for n in "ab")
    for dataset, options, cause in (
        (numbered, {"caption_dropout": 0.1}, "encode it with --text_model"),
        (path, {"caption_dropout": 0.1, "fields": ["key"]}, "add them to fields"),
        (path, {"caption_dropout": 10}, "from 0 to 1"),
        ([path, other], {}, "their text models"),
    ):
        with pytest.raises(ValueError, match=cause):
            first(dataset, 1, **options)
    next((path / "constants").iterdir()).write_bytes(b"")
    with pytest.raises(OSError, match="is missing or damaged"):
        first(path, 1, caption_dropout=0.1)


def test_bfloat16_stacked_layers_and_lists_of_captions_reach_a_batch(tmp_path):
    rows = write_stacked_text(tmp_path / "in")
    batch = next(iter(jaxenc.training_batches(tmp_path / "in", 3, shuffle=False)))
    assert batch["caption_embedding"].shape == (3, 4, 2, 12)
    for n, row in enumerate(rows):
        real = batch["caption_embedding"][n][batch["caption_embedding_mask"][n]]
        np.testing.assert_array_equal(real, row["caption_embedding"].astype(np.float32), strict=True)
        assert batch["caption"][n] in row["caption"]
