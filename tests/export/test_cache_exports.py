"""The exports for musubi-tuner and sd-scripts. In `scripts/check_caches.py` the trainers read them."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from caches import (
    FLUX1,
    FLUX2,
    SD,
    SD3,
    SDXL,
    STILL,
    WAN,
    amend,
    assert_holds,
    cached,
    config,
    dataset,
    files,
    moments,
    printed_flags,
    text,
)
from text_models import write_case

from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.text.settings import TextSettings


@pytest.fixture
def export(cli):
    def run(format, *flags, input="in", output="x", exit=0):
        ran = cli("export", f"--input={input}", f"--output={output}", f"--format={format}", *flags, exit=exit)
        return ran.err

    return run


def first(array):
    """The mean, with its channels first."""
    return np.moveaxis(array[..., :2], -1, 0)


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


def clip(frames=3, **more):
    return {"image_moments": None, "video_moments": moments(frames, 4, 6), **more}


def test_wans_stills_and_clips_are_datasets_of_their_own(export):
    rows = dataset("Wan", WAN, {}, clip(3), clip(2))
    assert "--task=t2v-14B" in printed_flags(export("musubi"))
    for name, frames in (("a-000001_00000-009", 3), ("a-000002_00000-005", 2)):
        wanted = {f"latents_{frames}x4x6_float32": wan_latents(rows[4 - frames]["video_moments"])}
        assert_holds(f"{name}_0048x0032_wan.safetensors", wanted)
    stills, clips = config()["datasets"]
    assert clips["target_frames"] == [9] and len(os.listdir(clips["video_directory"])) == 4
    assert len(os.listdir(stills["image_directory"])) == 2


I2V_ROLES = {"first_frame_moments": ("first_frame", "time", *STILL), "clip": ("feature", "time", "", "")}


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


def latent_file(latents, original=(300, 100), box=(0, 8, 48, 24), **more):
    arrays = {"latents": latents, "original_size": np.array(original), "crop_ltrb": np.array(box, float)}
    return arrays | more


def sized(arrays):
    return {f"{name}_4x6": array for name, array in arrays.items()}


def test_sdxl_has_raw_latents_their_mirror_alpha_and_each_encoders_states(export):
    views, alpha = moments(2, 4, 6), np.random.default_rng(0).integers(256, size=(2, 32, 48), dtype=np.uint8)
    row = {"image_moments": views, "alpha": alpha, "original_size": np.int32([[100, 300]] * 2)}
    roles = {"image_moments": ("moments", "view", *STILL), "alpha": ("alpha", "view", "height", "width")}
    roles |= {"original_size": ("geometry", "view", ""), "flipped": ("geometry", "view")}
    flips = [row | {"flipped": np.array([is_first, not is_first])} for is_first in (False, True)]
    rows = dataset("SDXL", SDXL | {"view_shape": [2]}, *flips, roles=roles, text_model={"widths": [2, 3]})
    said = export("sd-scripts")
    for n in (0, 1):
        more = {"latents_flipped": first(views[1 - n]), "alpha_mask": alpha[n] / np.float32(255)}
        wanted = latent_file(first(views[n]), **more)
        assert_holds(f"a-00000{n}_0048x0032_sdxl.npz", wanted | sized(wanted))
    states, pooled = (rows[0][name].astype(np.float32) for name in ("caption_embedding", "caption_pooled"))
    wanted = {"hidden_state1": states[:, :2], "hidden_state2": states[:, 2:], "pool2": pooled}
    assert_holds("a-000000_te_outputs.npz", wanted)
    assert config()["general"] == {"enable_bucket": False, "flip_aug": True, "enable_wildcard": False}
    assert config()["datasets"][0]["subsets"][0]["alpha_mask"]
    assert {"--cache_latents_to_disk", "--cache_text_encoder_outputs_to_disk"} < set(printed_flags(said))


def test_flux1_has_scaled_latents_and_the_tokenizers_mask(export):
    (row,) = dataset("FLUX.1", FLUX1, {"original_size": None})
    said = export("sd-scripts", output="y")
    assert "masks are all ones" in said and "--t5xxl_max_token_length=6" in printed_flags(said)
    write_case("flux1", "text")
    assert "masks" not in export("sd-scripts")
    latents = (first(row["image_moments"]) - np.float32(0.1159)) * np.float32(0.3611)
    assert_holds("a-000000_0048x0032_flux.npz", sized(latent_file(latents, (48, 32), (0, 0, 48, 32))))
    wanted = {
        "l_pooled": row["caption_pooled"],
        "t5_out": row["caption_embedding"],
        "txt_ids": np.zeros((6, 3)),
    }
    wanted = {name: array.astype(np.float32) for name, array in wanted.items()}
    wanted |= {"t5_attn_mask": np.array([1, 1, 1, 0, 0, 0]), "apply_t5_attn_mask": np.array(False)}
    assert_holds("a-000000_flux_te.npz", wanted)


@pytest.mark.parametrize("stored", [80, 77], ids=["with T5", "without"])
def test_sd3_has_raw_latents_and_clips_states_apart_from_t5s(export, stored):
    embedding = text(stored, 5, dtype=np.float32)
    (row,) = dataset("SD3", SD3, {"caption_embedding": embedding}, length=80, text_model={"widths": [1, 2]})
    assert "--t5xxl_max_token_length=3" in printed_flags(export("sd-scripts"))
    assert_holds("a-000000_0048x0032_sd3.npz", sized(latent_file(first(row["image_moments"]))))
    wanted = {"lg_out": embedding[:77, :3], "lg_pooled": row["caption_pooled"].astype(np.float32)}
    wanted["t5_out"] = embedding[77:] if stored == 80 else np.zeros((3, 5), np.float32)
    wanted |= {
        f"{name}_attn_mask": np.ones(n, int) for name, n in (("clip_l", 77), ("clip_g", 77), ("t5", 3))
    }
    wanted |= {f"apply_{name}_attn_mask": np.array(False) for name in ("lg", "t5")}
    assert_holds("a-000000_sd3_te.npz", wanted)


def listed():
    """Each picture's metadata, with its dataset's and subset's settings."""
    return [
        json.loads(line) | {"resolution": each["resolution"]} | subset
        for each in config()["datasets"]
        for subset in each["subsets"]
        for line in Path(subset["metadata_file"]).read_bytes().splitlines()
    ]


def test_each_size_is_a_dataset_whose_one_bucket_is_that_size(export):
    sides = [(4, 6), (3, 5), (4, 6), (2, 3)]
    dataset(None, SD, *({"image_moments": moments(*side)} for side in sides))
    export("sd-scripts", "--rows_per_file=1")
    assert not config()["general"]["enable_bucket"] and len(config()["datasets"]) == 3
    entries = sorted(listed(), key=lambda entry: entry["image_path"])
    for entry, (height, width) in zip(entries, sides, strict=True):
        assert entry["resolution"] == entry["image_size"] == [8 * width, 8 * height]
        name = f"{entry['image_path'][:-4]}_{8 * width:04d}x{8 * height:04d}_sd.npz"
        assert np.load(Path(entry["image_dir"], name))["latents"].shape == (2, height, width)


def test_captions_that_sd_scripts_embeds_are_lines_to_draw_from(export):
    rows = [{"caption": ["a {b|c}", "two\nlines"]}, {"key": "1_sks dog/a", "caption": None}]
    dataset("SD 1.x and 2.x", SD, *rows, text_model={"layer": -2})
    assert printed_flags(export("sd-scripts"))[1:] == [
        "--cache_latents",
        "--cache_latents_to_disk",
        "--clip_skip=2",
    ]
    assert [entry["caption"] for entry in listed()] == ["a {{b|c}}\ntwo lines", "sks dog"]
    assert config()["general"]["enable_wildcard"]


KEYS = [
    "10_cat/a",
    "10_cat/A",
    "10_cat/a",
    "x/2_dog/000_b/2024_trip/.c.d",
    "../../e",
    "",
    "猫" * 200,
    "3_f",
    "a_0048x0032",
]


@pytest.mark.parametrize("format", ["musubi", "sd-scripts"])
def test_any_key_gets_a_name_of_its_own_and_its_folders_repeats(export, format):
    pipeline, model = ("Z-Image", FLUX1) if format == "musubi" else ("SDXL", SDXL)
    caption, output = 'a "b"\n[c] \\ \u2028', 'it\'s "$(x)" \\ #é'
    dataset(pipeline, model, *({"key": key, "caption": caption} for key in KEYS))
    said = export(format, output=output)
    assert "5 rows 1 time, 1 row 2 times, 3 rows 10 times" in said
    assert printed_flags(said)[0] == f"--dataset_config={os.path.abspath(output)}/dataset.toml"
    os.rename(output, "x")
    export(format)
    subsets = config()["datasets"] if format == "musubi" else config()["datasets"][0]["subsets"]
    found = {it["num_repeats"]: Path(it.get("image_dir") or it["cache_directory"]) for it in subsets}
    names = {n: [path.name.lower() for path in folder.glob("*_te*")] for n, folder in found.items()}
    assert {n: len(set(each)) for n, each in names.items()} == {1: 5, 2: 1, 10: 3}
    assert all(name.count(".") == 1 for each in names.values() for name in each)
    assert format == "musubi" or {entry["caption"] for entry in listed()} == {caption}


@pytest.mark.parametrize("format", ["musubi", "sd-scripts"])
def test_a_rerun_mends_the_files_to_the_byte_and_keeps_the_users_toml(export, format):
    row = {"image_moments": moments(4, 6, log_variance=0)}
    row |= {"control_moments": row["image_moments"]} if format == "musubi" else {}
    dataset("FLUX.1", FLUX1, *[row] * 7, roles={"control_moments": ("moments", *STILL)})
    export(format, "--rows_per_file=2")
    Path("x/dataset.toml").write_text(Path("x/dataset.toml").read_text() + "# Mine.\n")
    whole = files()
    assert len({data for name, data in whole.items() if "0048x0032" in name}) == 7  # Each has its own noise.
    os.remove("x/index/part-00000.jsonl")
    next(Path("x").glob("*/a-000002_*")).unlink()
    next(Path("x").glob("*/a-000006_*")).write_bytes(b"")
    said = export(format, "--rows_per_file=2")
    assert files() == whole and [n for n in range(4) if f"part-0000{n}" in said] == [0, 1, 3]
    dataset("FLUX.1", FLUX1, row, roles={"control_moments": ("moments", *STILL)}, folder="new")
    assert "another dataset" in export(format, input="new", exit=2) and files() == whole


SECOND = {"other_moments": moments(4, 6)}


@pytest.mark.parametrize(
    ("format", "pipeline", "model", "rows", "text_model", "remedy"),
    [
        ("musubi", None, WAN, [], None, "--text_model"),
        ("musubi", "SDXL", SDXL, [], None, "--text_model"),
        ("musubi", "Wan", FLUX1, [], None, "--model=wan2.1-vae"),
        ("musubi", "Wan", WAN | {"stride": 16}, [], None, "--model=wan2.1-vae"),
        ("musubi", "Wan", WAN | {"pixel_range": "unit"}, [], None, "--pixel_range=signed"),
        ("musubi", "Wan", WAN, [{"image_moments": moments(3, 6)}], None, "multiples of 16"),
        ("musubi", "Wan", WAN, [clip()], {"class": "WanImageToVideoPipeline"}, "--first_frame"),
        (
            "musubi",
            "Wan",
            WAN,
            [clip(first_frame_moments=moments(3, 4, 6))],
            {"has_image_encoder": True},
            "CLIP",
        ),
        ("musubi", "Wan", WAN, [clip(first_frame_moments=moments(3, 4, 6)), {}], None, "clips alone"),
        ("musubi", "Qwen-Image", WAN, [clip()], None, "stills alone"),
        ("musubi", "Qwen-Image", WAN, [SECOND], None, "--image_fields"),
        ("musubi", "Z-Image", SD3, [], None, "--model=flux1-vae"),
        ("musubi", "Z-Image", FLUX2, [], None, "--model=flux1-vae"),
        ("musubi", "Z-Image", {}, [], None, "--model=flux1-vae"),
        ("musubi", "Z-Image", FLUX1, [], {"layer": -1}, "without --text_layer"),
        ("musubi", "Z-Image", FLUX1, [{}, {"caption_embedding": None}], None, "--text_model"),
        ("musubi", "FLUX.2 dev", FLUX1, [], None, "--model=flux2-vae"),
        ("musubi", "FLUX.1", FLUX1, [], None, "--reference_fields"),
        ("sd-scripts", "Wan", WAN, [], None, "--text_model"),
        ("sd-scripts", None, {}, [], None, "--model"),
        ("sd-scripts", "SD 1.x and 2.x", SD, [{"caption": None}], None, "--keep"),
        ("sd-scripts", "SDXL", SD, [], None, "--model=sdxl-vae"),
        ("sd-scripts", "SDXL", {"kind": "vq"}, [], None, "--model=sdxl-vae"),
        ("sd-scripts", "SDXL", SDXL, [{"original_size": None}], None, "--record_geometry"),
        ("sd-scripts", "SDXL", SDXL, [{"caption_pooled": None}], None, "--text_model"),
        ("sd-scripts", "SDXL", SDXL, [clip()], None, "stills alone"),
        ("sd-scripts", "SDXL", SDXL | {"view_shape": [10]}, [], None, "--row_per_view"),
        ("sd-scripts", "FLUX.1", FLUX1, [{"image_moments": moments(3, 6)}], None, "multiples of 16"),
    ],
)
def test_what_a_trainer_would_misread_is_refused(export, format, pipeline, model, rows, text_model, remedy):
    roles = I2V_ROLES | {"other_moments": ("moments", *STILL)}
    dataset(pipeline, model, *rows, roles=roles, text_model=text_model)
    assert remedy in export(format, exit=2) and not os.path.exists("x")


@pytest.mark.parametrize("format", ["musubi", "sd-scripts"])
def test_a_folder_that_a_trainer_would_not_find_is_refused(export, format):
    dataset(*(("Z-Image", FLUX1) if format == "musubi" else ("SDXL", SDXL)))
    assert "none of [ * ?" in export(format, output="x[1]", exit=2) and os.listdir() == ["in"]


@pytest.mark.parametrize("format", ["musubi", "sd-scripts"])
def test_a_list_of_embedded_captions_must_have_one(export, format):
    (row,) = dataset(*(("Z-Image", FLUX1) if format == "musubi" else ("SDXL", SDXL)))

    def as_lists(longest):
        names = ("caption_embedding", "caption_pooled")
        amend(lambda manifest: [manifest["fields"][name].update(longest_list=longest) for name in names])

    as_lists(2)
    assert "without --caption_lines" in export(format, exit=2)
    as_lists(1)
    export(format)
    got = cached("*_te*")
    assert (
        got.get("hidden_state1", got.get("varlen_llm_embed_float16")).shape == row["caption_embedding"].shape
    )


def test_sdxls_refiner_is_refused(export):
    row = {"image_moments": moments(4, 6), "original_size": np.int32([100, 300])}
    roles = {"image_moments": ("moments", *STILL), "original_size": ("geometry", "")}
    dataset("SDXL", SDXL, row, roles=roles, text_model={"widths": [5]})
    assert "not its refiner" in export("sd-scripts", exit=2)
