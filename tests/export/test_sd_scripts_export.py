"""The names, shapes and values in sd-scripts' cache."""

import os
from pathlib import Path

import numpy as np
import pytest
from caches import (
    FLUX1,
    SD,
    SD3,
    SDXL,
    STILL,
    amend,
    assert_holds,
    cached,
    config,
    dataset,
    first,
    listed,
    moments,
    printed_flags,
    text,
)
from text_models import write_case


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


def test_sdxls_widths_come_from_its_pipeline_where_a_manifest_of_format_2_has_none(export):
    dataset("SDXL", SDXL, {"caption_embedding": text(6, 20)}, text_model={"widths": None})
    write_case("sdxl_refiner", "refiner")
    assert "not its refiner" in export("sd-scripts", "--text_model=refiner", exit=2)
    write_case("sdxl", "text")
    export("sd-scripts")
    assert [cached("*_te_outputs.npz")[f"hidden_state{n}"].shape for n in (1, 2)] == [(6, 8), (6, 12)]


def test_flux1_has_scaled_latents_and_the_tokenizers_mask(export):
    (row,) = dataset("FLUX.1", FLUX1, {"original_size": None})
    assert "--text_model" in export("sd-scripts", exit=2) and not os.path.exists("x")
    write_case("sd3", "other")
    assert "is SD3" in export("sd-scripts", "--text_model=other", exit=2)
    write_case("flux1", "moved")
    assert "--t5xxl_max_token_length=6" in printed_flags(export("sd-scripts", "--text_model=moved"))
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


@pytest.mark.parametrize("case", ["sd3", "sd3_without_t5"])
def test_sd3_has_raw_latents_and_clips_states_apart_from_t5s(export, case):
    has_t5 = case == "sd3"
    embedding = text(81 if has_t5 else 77, 24, dtype=np.float32)
    (row,) = dataset("SD3", SD3, {"caption_embedding": embedding}, length=81, text_model={"widths": None})
    write_case(case, "text")
    assert "--t5xxl_max_token_length=4" in printed_flags(export("sd-scripts"))
    assert_holds("a-000000_0048x0032_sd3.npz", sized(latent_file(first(row["image_moments"]))))
    wanted = {"lg_out": embedding[:77, :20], "lg_pooled": row["caption_pooled"].astype(np.float32)}
    wanted["t5_out"] = embedding[77:] if has_t5 else np.zeros((4, 24), np.float32)
    wanted["t5_attn_mask"] = np.array([1, 1, 1, 0]) * has_t5
    wanted |= dict.fromkeys(("clip_l_attn_mask", "clip_g_attn_mask"), np.array([1] * 4 + [0] * 73))
    wanted |= {f"apply_{name}_attn_mask": np.array(False) for name in ("lg", "t5")}
    assert_holds("a-000000_sd3_te.npz", wanted)


@pytest.mark.parametrize(("pipeline", "model"), [("FLUX.1", FLUX1), ("SD 1.x and 2.x", SD)])
def test_captions_are_needed_unless_no_picture_had_one(export, pipeline, model):
    write_case("flux1", "text")
    dataset(pipeline, model, *[{"caption": None}] * 2, notes={"missing_captions": {"count": 1}})
    assert "caption in --keep" in export("sd-scripts", exit=2)
    amend(lambda manifest: manifest["notes"]["missing_captions"].update(count=2))
    assert "no caption for 2 rows" in export("sd-scripts")


def test_a_manifest_cannot_send_the_export_to_a_server(export):
    dataset("FLUX.1", FLUX1, text_model={"name": "http://127.0.0.1:9/flux"})
    assert "if you trust that address" in export("sd-scripts", exit=2)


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
    rows = [{"caption": ["a {b|c}", "two\r\nlines"]}, {"key": "1_sks dog/a", "caption": None}]
    dataset("SD 1.x and 2.x", SD, *rows, text_model={"layer": -2})
    assert "In 1 row the caption has several lines" in (said := export("sd-scripts"))
    assert "Don't give sd-scripts --validation_split" in said
    assert printed_flags(said)[1:] == [
        "--cache_latents",
        "--cache_latents_to_disk",
        "--clip_skip=2",
    ]
    assert [entry["caption"] for entry in listed()] == ["a {{b|c}}\ntwo lines", "sks dog"]
    assert config()["general"]["enable_wildcard"]


def test_sdxls_refiner_is_refused(export):
    row = {"image_moments": moments(4, 6), "original_size": np.int32([100, 300])}
    roles = {"image_moments": ("moments", *STILL), "original_size": ("geometry", "")}
    dataset("SDXL", SDXL, row, roles=roles, text_model={"widths": [5]})
    assert "not its refiner" in export("sd-scripts", exit=2)
