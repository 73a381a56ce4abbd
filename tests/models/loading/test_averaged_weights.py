"""IBQ's and Open-MAGVIT2's files: which weights are taken, and that IBQ is never taken for taming's model."""

import dataclasses

import pytest
from model_files import load_case, publish, seeded_model, with_moving_average, write

from jaxenc import load_tokenizer
from jaxenc.errors import RequestError
from jaxenc.models.loading import presets, resolve
from jaxenc.models.loading.weights import export_weights


def hash_of(path, weights, config=None):
    config = config and write(path.parent / "given" / "settings.yaml", config)
    return load_tokenizer(write(path / "m.ckpt", {"state_dict": weights}), config=config).weights_hash


def with_arguments(config, **arguments):
    return {"model": config["model"] | {"init_args": config["model"]["init_args"] | arguments}}


@pytest.mark.parametrize("name", ["ibq", "open_magvit2"])
def test_the_average_is_taken_unless_the_config_says_not_to(name, tmp_path):
    case, folder = load_case(name), tmp_path / "model"
    both, trained = with_moving_average(case.weights), with_arguments(case.config, use_ema=True, wpe=0.01)
    average = hash_of(folder, case.weights, case.config)
    assert hash_of(folder, both, trained) == average
    assert hash_of(folder, both, with_arguments(case.config, use_ema=False)) != average
    del both["model_ema.decoderconv_outbias"]
    with pytest.raises(RequestError, match=r"average is incomplete.*decoderconv_outbias"):
        hash_of(folder, both, trained)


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
