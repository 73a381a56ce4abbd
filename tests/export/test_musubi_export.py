"""The names, shapes and values in musubi-tuner's cache."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from caches import (
    FLUX1,
    FLUX2,
    I2V_ROLES,
    STILL,
    WAN,
    amend,
    assert_holds,
    cached,
    clip,
    config,
    dataset,
    first,
    moments,
    printed_flags,
    text,
)
from text_models import write_case

from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.text.settings import TextSettings


def wan_latents(array):
    normalized = (array[..., :2] - np.float32([1, 2])) / np.float32([2, 4])
    return first(normalized.reshape(-1, *normalized.shape[-3:]))


def patches(array, order):
    return np.stack([array[y::2, x::2, c] for c, y, x in order])


def flux2_latents(array):
    packed = patches(array, [(c, y, x) for c in (0, 1) for y in (0, 1) for x in (0, 1)])
    numbers = np.arange(8, dtype=np.float32)[:, None, None]
    return (packed - numbers) / (numbers + 1)


def ideogram_latents(array):
    return patches(array, [(c, y, x) for y in (0, 1) for x in (0, 1) for c in (0, 1)])


@pytest.mark.parametrize(
    ("pipeline", "model", "suffix", "size", "latents", "name", "shape"),
    [
        ("Wan", WAN, "wan", "1x4x6", wan_latents, "varlen_t5", (2, 5)),
        ("Qwen-Image", WAN, "qi", "1x4x6", wan_latents, "varlen_vl_embed", (2, 5)),
        ("Krea 2", WAN, "kr2", "1x4x6", wan_latents, "varlen_krea2_vl_embed", (2, 3, 5)),
        ("Z-Image", FLUX1, "zi", "1x4x6", first, "varlen_llm_embed", (2, 5)),
        ("FLUX.2 klein", FLUX2, "f2k4b", "2x3", flux2_latents, "ctx_vec", (6, 7680)),
        ("FLUX.2 klein", FLUX2, "f2k9b", "2x3", flux2_latents, "ctx_vec", (6, 12288)),
        ("FLUX.2 dev", FLUX2, "f2d", "2x3", flux2_latents, "ctx_vec", (6, 5)),
        ("Ideogram 4", FLUX2, "i4", "1x2x3", ideogram_latents, "varlen_i4_llm_features", (2, 5)),
    ],
)
def test_each_of_musubis_rows(export, pipeline, model, suffix, size, latents, name, shape):
    row = {"image_moments": moments(4, 6, log_variance=0), "caption_embedding": text(*shape)}
    axes = ("embedding", "token", *["layer"] * (len(shape) - 2), "channel")
    dataset(pipeline, model, row | {"caption_pooled": None}, roles={"caption_embedding": axes})
    said = export("musubi")
    assert_holds(
        f"a-000000_0048x0032_{suffix}.safetensors", {f"latents_{size}_float32": latents(row["image_moments"])}
    )
    assert_holds(f"a-000000_{suffix}_te.safetensors", {f"{name}_float16": row["caption_embedding"]})
    folder = os.path.abspath("x/images-repeats-1")
    assert config() == {
        "general": {
            "resolution": [48, 32],
            "enable_bucket": True,
            "bucket_no_upscale": True,
            "batch_size": 1,
        },
        "datasets": [{"image_directory": folder, "cache_directory": folder, "num_repeats": 1}],
    }
    assert ("--model_version=klein-base-9b" in printed_flags(said)) == (suffix == "f2k9b")


def test_bfloat16_text_stays_bfloat16(export):
    embedding = (text(2, 5, dtype=np.float32) * 1e6).astype(ml_dtypes.bfloat16)
    dataset("Z-Image", FLUX1, {"caption_embedding": embedding}, constants={"caption_embedding": text(1, 5)})
    amend(lambda manifest: manifest["constants"]["caption_embedding"].update(dtype="bfloat16"))
    export("musubi")
    assert_holds("*_te.safetensors", {"varlen_llm_embed_bfloat16": embedding})


def test_kontext_has_scaled_samples_of_the_target_and_its_control(export):
    pair = {"image_moments": moments(32, 32, log_variance=2), "control_moments": moments(4, 2, seed=1)}
    (row,) = dataset("FLUX.1", FLUX1, pair, roles={"control_moments": ("moments", *STILL)})
    export("musubi")
    got = cached("a-000000_0256x0256_fk.safetensors")
    noise = (got.pop("latents_1x32x32_float32") / 0.3611 + 0.1159 - first(row["image_moments"])) / np.e
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1
    wanted = (first(row["control_moments"]) - 0.1159) * 0.3611
    np.testing.assert_allclose(got.pop("latents_control_1x4x2_float32"), wanted, atol=1e-5)
    assert not got
    wanted = {"t5_vec_float16": row["caption_embedding"], "clip_l_pooler_float16": row["caption_pooled"]}
    assert_holds("a-000000_fk_te.safetensors", wanted)


def test_flux2s_references_keep_the_flags_order_and_close_up(export):
    both = {"style_moments": moments(2, 2, seed=1), "face_moments": moments(4, 2, seed=2)}
    roles = dict.fromkeys(both, ("moments", *STILL))
    job = {"command": "encode", "settings": {"reference_fields": ["style", "face"]}}
    dataset("FLUX.2 dev", FLUX2, both, both | {"style_moments": None}, roles=roles, job=job)
    assert "--reference_fields" in export("musubi", exit=2)  # Which is the target?
    amend(lambda manifest: [manifest["fields"][name].update(reference=True) for name in both])
    export("musubi")
    target, style, face = (flux2_latents(it) for it in (moments(4, 6), *both.values()))
    wanted = {"latents_control_0_1x1_float32": style, "latents_control_1_2x1_float32": face}
    assert_holds("a-000000_*_f2d.safetensors", wanted | {"latents_2x3_float32": target})
    assert_holds(
        "a-000001_*_f2d.safetensors", {"latents_2x3_float32": target, "latents_control_0_2x1_float32": face}
    )


def test_wans_stills_and_clips_are_datasets_of_their_own(export):
    rows = dataset("Wan", WAN, {}, clip(3), clip(2))
    said = export("musubi")
    assert "your model's --task" in said and len(printed_flags(said)) == 1
    for name, frames in (("a-000001_00000-009", 3), ("a-000002_00000-005", 2)):
        wanted = {f"latents_{frames}x4x6_float32": wan_latents(rows[4 - frames]["video_moments"])}
        assert_holds(f"{name}_0048x0032_wan.safetensors", wanted)
    stills, clips = config()["datasets"]
    assert clips["target_frames"] == [9] and len(os.listdir(clips["video_directory"])) == 4
    assert len(os.listdir(stills["image_directory"])) == 2


@pytest.mark.parametrize("features", [None, text(9, 7, 2)])
def test_wans_image_to_video(export, features):
    given = moments(3, 4, 6, seed=1, log_variance=0)
    text_model = {"class": "WanImageToVideoPipeline", "has_image_encoder": features is not None}
    dataset(
        "Wan", WAN, clip(first_frame_moments=given, clip=features), roles=I2V_ROLES, text_model=text_model
    )
    assert printed_flags(export("musubi"))[1:] == [
        "--task=i2v-A14B" if features is None else "--task=i2v-14B"
    ]
    mask = np.broadcast_to(np.float32([1, 0, 0])[:, None, None], (4, 3, 4, 6))
    wanted = {"latents_image_3x4x6_float32": np.concatenate([mask, wan_latents(given)])}
    wanted |= {} if features is None else {"clip_float32": features[0].astype(np.float32)}
    assert_holds("*_wan.safetensors", wanted | {"latents_3x4x6_float32": wan_latents(moments(3, 4, 6))})


@pytest.mark.parametrize("image_encoder", [[None, None], ["transformers", "CLIPVisionModel"]])
def test_a_manifest_tells_wan_21s_image_to_video_from_22s(tmp_path, image_encoder):
    index = write_case("wan", tmp_path) / "model_index.json"
    changes = {"_class_name": "WanImageToVideoPipeline", "image_encoder": image_encoder}
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))
    settings = TextSettings(text_model=str(tmp_path))
    encoder = load_text_encoder(settings, precision="exact", store_dtype=None, weights=False)
    wanted = {"class": "WanImageToVideoPipeline", "has_image_encoder": any(image_encoder), "widths": [24]}
    assert {name: encoder.description["text_model"][name] for name in wanted} == wanted
