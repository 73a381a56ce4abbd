"""IBQ's and Open-MAGVIT2's files: which weights are taken, and that IBQ is never taken for taming's model."""

import dataclasses

import numpy as np
import pytest
from model_files import load_case, prefixed, publish, seeded_model, with_arguments, with_moving_average, write

from jaxenc import load_tokenizer
from jaxenc.errors import RequestError
from jaxenc.models.loading import presets, resolve
from jaxenc.models.loading.weights import export_weights


def hash_of(path, weights, config=None):
    config = config and write(path.parent / "given" / "settings.yaml", config)
    return load_tokenizer(write(path / "m.ckpt", {"state_dict": weights}), config=config).weights_hash


@pytest.mark.parametrize("name", ["ibq", "open_magvit2"])
def test_the_average_is_taken_where_the_config_asks_for_it(name, tmp_path):
    case, folder = load_case(name), tmp_path / "model"
    both, trained = with_moving_average(case.weights), with_arguments(case.config, use_ema=True, wpe=0.01)
    average = hash_of(folder, case.weights, case.config)
    assert hash_of(folder, both, trained) == average
    assert hash_of(folder, both, with_arguments(case.config, use_ema=False)) != average
    del both["model_ema.decoderconv_outbias"]
    with pytest.raises(RequestError, match=r"average is incomplete.*decoderconv_outbias"):
        hash_of(folder, both, trained)


@pytest.mark.parametrize(
    ("name", "class_path", "is_averaged"),
    [
        ("ibq", "src.IBQ.models.ibqgan_pretrain.IBQ", False),
        ("open_magvit2", "src.Open_MAGVIT2.models.lfqgan.VQModel", False),
        ("open_magvit2", "src.Open_MAGVIT2.models.lfqgan_pretrain.VQModel", True),
    ],
)
def test_a_config_without_use_ema_has_its_classs_default(name, class_path, is_averaged, tmp_path):
    case = load_case(name)
    write(
        publish(case, tmp_path) / "config.yaml", {"model": case.config["model"] | {"class_path": class_path}}
    )
    bias, average = resolve.resolve(tmp_path, None).weights["decoder.conv_out.bias"], case.weights
    np.testing.assert_array_equal(bias, average["decoder.conv_out.bias"] * (1 if is_averaged else -1))


def test_configs_beside_the_weights_must_agree_unless_one_is_named_for_them(tmp_path):
    case = load_case("open_magvit2")
    (publish(case, tmp_path) / "config.yaml").rename(tmp_path / "tokenizer.yaml")
    write(tmp_path / "environment.yaml", {"name": "training"})
    write(tmp_path / "llama.yaml", with_arguments(case.config, use_ema=True, stage="transformer"))
    assert resolve.resolve(tmp_path, None).config.details["use_ema"]
    write(tmp_path / "llama.yaml", with_arguments(case.config, use_ema=False, stage="transformer"))
    with pytest.raises(RequestError, match=r"llama\.yaml and .*tokenizer\.yaml.*--model_config"):
        resolve.resolve(tmp_path, None)
    (tmp_path / "tokenizer.yaml").rename(tmp_path / "model.yaml")
    assert resolve.resolve(tmp_path, None).config.details["use_ema"]


def test_the_networks_that_measured_it_in_training_are_left_out(tmp_path):
    case = load_case("open_magvit2")
    names = ("inception_model.blocks.0.0.bn.running_mean", "lpips_vgg.lin0.weight", "lpips_alex.lin0.weight")
    weights = with_moving_average(case.weights) | dict.fromkeys(names, np.ones(3, "f4"))
    assert len(resolve.resolve(write(tmp_path / "m.ckpt", weights), None).weights) == len(case.weights)


def test_the_first_stage_of_ibqs_transformer_is_not_taken_for_tamings(tmp_path):
    weights = prefixed("first_stage_model.", load_case("ibq").weights)
    weights["transformer.class_emb.embedding_table.weight"] = np.ones((3, 4), "f4")
    with pytest.raises(RequestError, match="IBQ's or taming's"):
        hash_of(tmp_path, weights)


def test_open_magvit2_needs_no_config_and_its_stated_size_is_not_believed(tmp_path):
    case = load_case("open_magvit2")
    tokenizer = load_tokenizer(publish(case, tmp_path / "whole"))
    assert (tokenizer.resolution, tokenizer.codebook_size) == (256, 2**17)
    assert hash_of(tmp_path / "bare", with_moving_average(case.weights)) == tokenizer.weights_hash


def test_ibq_without_its_yaml_is_settled_by_a_config_or_its_preset(tmp_path, monkeypatch):
    case = load_case("ibq")
    weights, whole = with_moving_average(case.weights), load_tokenizer(publish(case, tmp_path / "whole"))
    with pytest.raises(RequestError, match=r"IBQ's or taming's.*quantizer: ibq.*--model_config"):
        hash_of(tmp_path / "bare", weights)
    own = {"jaxenc_model": 1, "architecture": {"quantizer": "ibq"}}
    assert hash_of(tmp_path / "bare", weights, own) == whole.weights_hash
    local = resolve._Address("local", str(tmp_path / "bare"), presets.PRESETS["ibq-16384"])
    monkeypatch.setattr(resolve, "_address", lambda model: local)
    assert load_tokenizer("ibq-16384").weights_hash == whole.weights_hash


def test_weights_of_ibqs_depth_are_not_taken_for_tamings_even_without_the_average(tmp_path):
    shape = load_tokenizer(publish(load_case("ibq"), tmp_path / "whole")).autoencoder.architecture
    weights = export_weights(seeded_model(dataclasses.replace(shape, res_blocks=4, attention_levels=())))
    with pytest.raises(RequestError, match="IBQ's or taming's"):
        hash_of(tmp_path / "bare", weights)
