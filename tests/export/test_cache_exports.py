"""What musubi-tuner's and sd-scripts' exports share. In `scripts/check_caches.py` the trainers read them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from caches import (
    FLUX1,
    FLUX2,
    I2V_ROLES,
    SD,
    SD3,
    SDXL,
    STILL,
    WAN,
    amend,
    cached,
    clip,
    config,
    dataset,
    files,
    listed,
    moments,
    printed_flags,
    text,
)
from making import npy, tar_bytes, write
from model_files import load_case, publish
from text_models import write_case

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


def test_an_inputs_own_name_gives_repeats_also_after_a_rewrite(cli, export, tmp_path):
    def encode(output, *inputs):
        flags = ("--encoded_field=npy", "--model=vae", "--resolution=8", "--views=mirror")
        cli("encode", *(f"--input={it}" for it in inputs), f"--output={output}", *flags)

    def repeats(input, *flags):
        export("sd-scripts", *flags, input=input, output=f"{input}-cache")
        lines = Path(f"{input}-cache/index/part-00000.jsonl").read_text().splitlines()
        return {(it["key"], it["repeats"], it["metadata"]["caption"]) for it in map(json.loads, lines)}

    config = publish(load_case("diffusers_kl"), tmp_path / "vae") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"scaling_factor": 0.18215, "shift_factor": 0})
    )
    array = npy(np.full((2, 4, 4, 12), -1, np.float32))
    write({f"{name}.npy": array for name in ("10_cat/a", "10_cat/b", "2_dog/c", "2_dog/3_pup/d")})
    write({"4_part.tar": tar_bytes({"e.npy": array})})
    encode("in", "10_cat", "2_dog", "4_part.tar")
    wanted = {("a", 10, "cat"), ("b", 10, "cat"), ("c", 2, "dog"), ("3_pup/d", 3, "pup"), ("e", 1, "")}
    assert repeats("in", "--row_per_view") == wanted
    cli("rewrite", "--input=in", "--output=7_again")
    assert repeats("7_again", "--row_per_view", "--shuffle") == wanted
    os.rename("10_cat", "5_cat")
    encode("renamed", "5_cat", "2_dog", "4_part.tar")
    refusal = export("sd-scripts", "--row_per_view", input="renamed", output="in-cache", exit=2)
    assert "another dataset" in refusal


def test_the_toml_follows_a_folder_that_took_its_parents_place(export):
    dataset("Z-Image", FLUX1)
    export("musubi", output="x/inner")
    os.rename("x", "parent")
    os.rename("parent/inner", "x")
    edited = Path("x/dataset.toml").read_text() + "# Mine.\n"
    Path("x/dataset.toml").write_text(edited)
    assert "dataset.toml.old" in export("musubi") and Path("x/dataset.toml.old").read_text() == edited
    assert config()["datasets"][0]["cache_directory"] == os.path.abspath("x/images-repeats-1")


@pytest.mark.parametrize("format", ["musubi", "sd-scripts"])
def test_a_rerun_mends_the_files_to_the_byte_and_keeps_the_users_toml(export, format):
    row = {"image_moments": moments(4, 6, log_variance=0)}
    row |= {"control_moments": row["image_moments"]} if format == "musubi" else {}
    dataset("FLUX.1", FLUX1, *[row] * 7, roles={"control_moments": ("moments", *STILL)})
    write_case("flux1", "text")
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
        ("musubi", "Wan", WAN, [{}, {"caption_embedding": text(513, 5)}], None, "without --text_length"),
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
    states = (
        got["varlen_llm_embed_float16"]
        if format == "musubi"
        else np.hstack([got[f"hidden_state{n}"] for n in (1, 2)])
    )
    np.testing.assert_array_equal(states, row["caption_embedding"])
