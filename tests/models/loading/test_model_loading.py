"""The ways that checkpoints are laid out, and the ways that they are wrong.

Equal hashes mean equal weights and architecture, so `test_model_parity.py` vouches for each layout here.
"""

import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
import yaml
from model_files import flax_tree, llamagen_names, load_case, prefixed, publish, torch_bytes, write, zip_bytes

from jaxenc import load_tokenizer
from jaxenc.errors import RequestError
from jaxenc.models.loading.resolve import resolve
from jaxenc.models.loading.weight_hash import hash_weights


def hash_of(model, config=None):
    checkpoint = resolve(model, config)
    return hash_weights(checkpoint.architecture, checkpoint.weights)


def published_hash(case, tmp_path):
    return hash_of(publish(case, tmp_path / "published"))


def refused(model, *causes, **options):
    with pytest.raises(RequestError) as caught:
        load_tokenizer(model, **options)
    for cause in causes:
        assert cause in str(caught.value)


def test_the_hash_is_the_same_in_every_release(tmp_path):
    """Datasets store it. If this fails, mend `hash_weights`, not the test."""
    tokenizer = load_tokenizer(publish(load_case("ldm_kl"), tmp_path))
    assert tokenizer.weights_hash == "9b07efbda6bfd7618c6d904fa4335e1f15f8ff847ebc2e92a51a313d96b37393"


def test_the_hash_follows_one_weight_and_what_weights_do_not_show(tmp_path):
    case = load_case("diffusers_kl")
    hashes = {hash_of(publish(case, tmp_path))}
    case.config["norm_num_groups"] = 4
    hashes.add(hash_of(publish(case, tmp_path)))
    case.weights["decoder.conv_out.bias"][2] += 1e-6
    hashes.add(hash_of(publish(case, tmp_path)))
    assert len(hashes) == 3


@pytest.mark.parametrize("family", ["taming_vq", "taming_gumbel", "ldm_kl", "diffusers_vq"])
def test_the_architecture_is_inferred_without_a_config(family, tmp_path):
    case = load_case(family)
    assert hash_of(write(tmp_path / "bare" / "w.safetensors", case.weights)) == published_hash(case, tmp_path)


@pytest.mark.parametrize("prefix", ["", "module.", "first_stage_model.", "vae.", "_orig_mod.model.vqgan."])
def test_the_autoencoder_is_found_in_a_whole_pipeline(prefix, tmp_path):
    case = load_case("ldm_kl")
    others = {"model.diffusion_model.out.weight": np.full(3, np.nan, "f4")} if prefix else {}
    others |= prefixed("cond_stage_model.", load_case("taming_gumbel").weights) if prefix else {}
    ours = prefixed(prefix, case.weights | {"model_ema.encoderconv_inbias": np.ones(3, "f4")})
    assert hash_of(write(tmp_path / "sd.ckpt", {"state_dict": ours | others})) == published_hash(
        case, tmp_path
    )


@pytest.mark.parametrize("old_norms", [False, True])
def test_vqgan_jax(old_norms, tmp_path):
    case = load_case("taming_vq")
    params = case.config["model"]["params"]
    write(tmp_path / "flax" / "config.json", params["ddconfig"] | {"n_embed": 256, "embed_dim": 8})
    write(tmp_path / "flax" / "flax_model.msgpack", flax_tree(case.weights, old_norms=old_norms))
    tokenizer = load_tokenizer(tmp_path / "flax")
    assert (tokenizer.weights_hash, tokenizer.pixel_range) == (published_hash(case, tmp_path), "unit")
    assert (tokenizer.stride, tokenizer.codebook_size, tokenizer.resolution) == (4, 256, 32)


@pytest.mark.parametrize("name", ["diffusion_pytorch_model.bin", "diffusion_flax_model.msgpack"])
def test_the_older_attention_names_of_diffusers(name, tmp_path):
    case, old = (
        load_case("diffusers_kl"),
        {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"},
    )
    weights = {re.sub(r"to_(out\.0|.)", lambda m: old[m[0]], key): w for key, w in case.weights.items()}
    write(tmp_path / "old" / "config.json", case.config)
    write(tmp_path / "old" / name, flax_tree(weights) if "flax" in name else weights)
    tokenizer = load_tokenizer(tmp_path / "old")
    assert (tokenizer.weights_hash, tokenizer.pixel_range) == (published_hash(case, tmp_path), "signed")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_pipeline_with_a_half_precision_variant(dtype, tmp_path):
    case, vae = load_case("diffusers_kl"), tmp_path / "pipeline" / "vae"
    halves = {name: weight.astype(dtype) for name, weight in case.weights.items()}
    write(vae.parent / "whole.safetensors", b"not read")
    write(vae.parent / "unet" / "diffusion_pytorch_model.safetensors", b"not read")
    write(vae / "diffusion_pytorch_model.fp16.safetensors", halves)
    assert hash_of(publish(case, vae).parent) == published_hash(case, tmp_path)
    (vae / "diffusion_pytorch_model.safetensors").unlink()
    case.weights = {name: half.astype("f4") for name, half in halves.items()}
    assert hash_of(vae.parent) == published_hash(case, tmp_path)


def test_llamagen_uses_model_before_ema(tmp_path):
    case = load_case("llamagen")
    weights = llamagen_names(case.weights)
    other = {name: weight + 1 for name, weight in weights.items()}
    assert hash_of(write(tmp_path / "both.pt", {"ema": other, "model": weights})) == published_hash(
        case, tmp_path
    )
    assert hash_of(write(tmp_path / "ema.pt", {"ema": weights})) == published_hash(case, tmp_path)
    refused(write(tmp_path / "two.pt", {"a": other, "b": weights}), "several autoencoders", "a., b.")


def test_a_training_run_of_a_second_stage(tmp_path):
    case, run = load_case("ldm_kl"), tmp_path / "logs" / "2021-01-20T16-04-20_coco"
    stages = {
        "first_stage_config": case.config["model"],
        "cond_stage_config": {"params": {"ddconfig": {"ch": 1}}},
    }
    write(run / "configs" / "2021-01-20-project.yaml", {"model": {"params": stages | {"scale_factor": 0.5}}})
    write(run / "configs" / "2021-01-21-lightning.yaml", b"gpus: !!python/tuple [0, 1]")
    write(run / "images" / "train.png", b"")
    write(run / "checkpoints" / "epoch=3.ckpt", b"not read")
    last = write(
        run / "checkpoints" / "last.ckpt", {"state_dict": prefixed("first_stage_model.", case.weights)}
    )
    for path in (run.parent, run, last.parent, last):
        assert hash_of(path) == published_hash(case, tmp_path)
        assert resolve(path, None).config.scale == 0.5


def test_a_scale_that_training_measured(tmp_path):
    weights = prefixed("first_stage_model.", load_case("ldm_kl").weights) | {
        "scale_factor": np.array(0.25, "f4")
    }
    tokenizer = load_tokenizer(write(tmp_path / "ldm.ckpt", {"state_dict": weights}))
    assert (tokenizer.scale, tokenizer.shift, tokenizer.resolution) == (0.25, 0.0, 256)


@pytest.mark.parametrize("top", ["", "vq-f8/"])
def test_a_zip_that_holds_the_checkpoint(top, tmp_path):
    case = load_case("taming_gumbel")
    members = {
        f"{top}model.ckpt": torch_bytes({"state_dict": case.weights}),
        f"{top}config.yaml": yaml.safe_dump(case.config).encode(),
        "__MACOSX/._model.ckpt": b"",
    }
    path = write(tmp_path / "vq-f8.zip", zip_bytes(members, zipfile.ZIP_DEFLATED))
    assert hash_of(path) == published_hash(case, tmp_path)
    assert resolve(path, None).config.resolution == 32
    unpacked = write(path.with_name("model.ckpt"), members[f"{top}model.ckpt"])
    assert resolve(tmp_path, None).label == str(unpacked)


def test_a_folder_of_several_models(tmp_path):
    for name in ("taming_vq", "ldm_kl"):
        case = load_case(name)
        write(tmp_path / f"{name}.ckpt", case.weights)
        write(tmp_path / f"{name}.yaml", case.config)
    write(tmp_path / "config.yaml", {"model": "a job's own config", "output": "codes"})
    assert resolve(tmp_path / "ldm_kl.ckpt", None).label.endswith("ldm_kl.yaml)")
    assert resolve(write(tmp_path / "bare.ckpt", case.weights), None).config.resolution is None
    refused(tmp_path, "several weights files", "ldm_kl.ckpt")
    refused(tmp_path / "ldm_kl.ckpt", "taming_vq.yaml", "missing weights", config=tmp_path / "taming_vq.yaml")
    refused(
        tmp_path / "ldm_kl.ckpt",
        "config.yaml: this describes no autoencoder",
        config=tmp_path / "config.yaml",
    )


def test_ldm_without_attention(tmp_path):
    case = load_case("ldm_kl")
    case.config["model"]["params"]["ddconfig"] |= {"attn_type": "none", "attn_resolutions": [16]}
    case.weights = {name: weight for name, weight in case.weights.items() if "attn" not in name}
    tokenizer = load_tokenizer(write(tmp_path / "bare" / "model.ckpt", case.weights))
    assert tokenizer.weights_hash == published_hash(case, tmp_path)
    assert tokenizer.autoencoder.encoder.mid.attn_1 is None


def test_the_default_sample_size_of_diffusers_is_no_resolution(tmp_path):
    case = load_case("diffusers_vq")
    assert case.config["sample_size"] == 32
    assert load_tokenizer(publish(case, tmp_path)).resolution == 256


def test_what_weights_cannot_show_is_asked_for(tmp_path):
    case = load_case("diffusers_kl")
    path = write(tmp_path / "bare" / "vae.safetensors", case.weights)
    refused(path, "vae.safetensors", "norm groups", "--model_config")
    config = write(tmp_path / "own.yaml", {"jaxenc_model": 1, "architecture": {"norm_groups": 8}, "scale": 2})
    tokenizer = load_tokenizer(path, config=config)
    assert (tokenizer.weights_hash, tokenizer.scale) == (published_hash(case, tmp_path), 2)


@pytest.mark.parametrize(
    ("family", "name", "value", "cause"),
    [
        ("taming_vq", "encoder.conv_in.weight", None, "missing weights: {}."),
        ("taming_vq", "quantize.embedding.weight", None, "{} are missing"),
        ("ldm_kl", "decoder.conv_in.weight", None, "missing weights: {}."),
        ("diffusers_vq", "decoder.up_blocks.0.attentions.1.to_out.0.bias", None, "missing weights: {}."),
        ("taming_vq", "encoder.down.1.block.0.conv1.weight", np.ones((64, 64, 3, 3), "f4"), "weights: {} is"),
        (
            "diffusers_vq",
            "quant_conv.bias",
            np.ones(5, "f4"),
            "misshapen weights: {} is (5,) and should be (4,)",
        ),
        ("ldm_kl", "encoder.mid.gate.weight", np.ones(5, "f4"), "unexpected weights: {}."),
        ("ldm_kl", "latent_norm.weight", np.ones(5, "f4"), "unexpected weights: {}."),
        ("ldm_kl", "decoder.conv_out.bias", np.array([0, np.inf, 0], "f4"), "{} holds non-finite"),
        ("ldm_kl", "decoder.conv_out.bias", np.ones(3, "i1"), "{} is int8"),
        ("ldm_kl", "encoder.conv_in.weight", np.ones((32, 182, 3, 3), "f4"), "in_channels is 182"),
        ("ldm_kl", "encoder.conv_in.weight", np.ones((32, 3, 3, 3, 3), "f4"), "3-D convolution"),
        ("ldm_kl", "decoder.mid.block_1.norm1.conv_y.weight", np.ones(5, "f4"), "spatial norm"),
        ("ldm_kl", "encoder.mid.attn_1.to_qkv.weight", np.ones(5, "f4"), "linear attention"),
        ("taming_vq", "quantize.used", np.ones(5, "i1"), "remapped codebook"),
    ],
)
def test_a_wrong_weight_is_named(family, name, value, cause, tmp_path):
    weights = {key: w for key, w in (load_case(family).weights | {name: value}).items() if w is not None}
    refused(write(tmp_path / "wrong.ckpt", weights), "wrong.ckpt", cause.format(name))


def test_a_config_shows_that_a_whole_block_is_missing(tmp_path):
    case = load_case("taming_vq")
    case.weights = {name: weight for name, weight in case.weights.items() if ".attn." not in name}
    refused(publish(case, tmp_path), "model.ckpt", "config.yaml", "missing weights: decoder.up.2.attn.0")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"_class_name": "AutoencoderKLCogVideoX"}, "AutoencoderKLCogVideoX"),
        ({"_class_name": "VQModel", "norm_type": "spatial"}, "MoVQ"),
        ({"_class_name": "VQModel", "act_fn": "relu"}, "act_fn is 'relu'"),
        ({"_class_name": "VQModel", "up_block_types": ["ResnetUpsampleBlock2D"]}, "ResnetUpsampleBlock2D"),
        ({"model": {"params": {"ddconfig": {"attn_type": "linear"}}}}, "attn_type is 'linear'"),
        ({"model": {"params": {"ddconfig": {"tanh_out": True}}}}, "tanh_out"),
        ({"model": {"params": {"ddconfig": {}, "remap": "used.npy"}}}, "remap"),
        ({"model": {"class_path": "IBQ.models.ibqgan.VQModel", "init_args": {"ddconfig": {}}}}, "ibqgan"),
        ({"model": {"target": "src.models.lfqgan.VQModel", "params": {"ddconfig": {}}}}, "lfqgan.VQModel"),
        ({"model": {"params": {"first_stage_config": {"target": "my.Engine"}}}}, "class is my.Engine"),
        ({"_target_": "my.Tokenizer", "ddconfig": {}}, "class is my.Tokenizer"),
        ({"model_type": "ibq"}, "class is ibq"),
        ({"architectures": ["IBQ"], "ch_mult": [1]}, "class is ['IBQ']"),
        ({"ddconfig": {}, "l2_normalize": True, "legacy": False}, "unknown settings l2_normalize."),
        ({"ch_mult": [1], "use_pooling": True}, "unknown settings use_pooling."),
        ({"_class_name": "AutoencoderKL", "latents_mean": [1], "shift_factor": 1}, "keep one"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        ({"ch": "wide", "ch_mult": [1]}, "wrong type"),
        ({"jaxenc_model": 2}, "Upgrade"),
        (b'{"ch_mult": [1, ', "neither JSON nor YAML"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(config, cause, tmp_path):
    write(tmp_path / "model.ckpt", b"not read")
    refused(write(tmp_path / "config.json", config).parent, "config.json", cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"\x89PNG\r\n\x1a\n" + bytes(30), "not a torch, safetensors or Flax"),
        (zip_bytes({"notes.txt": b"", "a.png": b""}), "no weights file"),
        (zip_bytes({"m/data.pkl": b"", "m/constants.pkl": b""}), "TorchScript"),
        ({"lm_head.weight": np.ones(2, "f4")}, "no supported autoencoder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(content, cause, tmp_path):
    refused(write(tmp_path / "model.ckpt", content), "model.ckpt", cause)


@pytest.mark.parametrize("name", ["model.safetensors", "flax_model.msgpack", "model.ckpt"])
def test_a_cut_file(name, tmp_path):
    weights = load_case("ldm_kl").weights
    path = write(tmp_path / name, flax_tree(weights) if "flax" in name else weights)
    refused(write(path, path.read_bytes()[:-100]), name, "cut short")


def test_names_that_lead_nowhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    refused("vq-f88", "Did you mean vq-f8?")
    refused("", "The presets are tiny")
    refused("models", "the folder is empty")
    refused("models/vqgan", "no such file or folder")
    refused("elsewhere/vqgan.ckpt", "no such file or folder")
    refused(tmp_path / "tiny", "no such file or folder")
    refused("tiny", "absent.yaml: no such file", config="absent.yaml")
    refused("tiny", "choose unit or signed", pixel_range="0..1")
    refused("pixels", "choose auto, exact, balanced or fast", precision="bf16")
