"""What a local copy doesn't state: pixel ranges and the normalisation of latents. Guesses are said."""

import jax
import numpy as np
import pytest
from model_files import load_case, publish, write

from jaxenc import load_tokenizer
from jaxenc.errors import RequestError
from jaxenc.models.picture_encoder import PictureEncoder


def summary(tokenizer):
    return PictureEncoder(tokenizer, [(32, 32)]).summary


def normalized(tokenizer, value):
    """What `sample` makes of latents that are `value` in each of six channels."""
    return np.asarray(tokenizer.sample(np.repeat([value, -90], 6), jax.random.key(0)))


def test_a_local_copy_of_amused_is_unit_unless_told_otherwise(tmp_path):
    case = load_case("diffusers_vq")
    assert load_tokenizer(publish(case, tmp_path)).pixel_range == "signed"
    case.config["lookup_from_codebook"] = True
    guessed, told = load_tokenizer(publish(case, tmp_path)), load_tokenizer(tmp_path, "signed")
    assert (guessed.pixel_range, told.pixel_range) == ("unit", "signed")
    assert "guessed: pixel range unit" in summary(guessed) and "guessed" not in summary(told)
    # Release 1 took it as signed, and a job's identity holds nothing else that a guess decides.
    identity = {"weights_hash": guessed.weights_hash, "pixel_range": "signed", "precision": "exact"}
    assert PictureEncoder(told, [(32, 32)]).identity == identity


def test_amused_is_recognised_without_its_config(tmp_path):
    weights = {name: w for name, w in load_case("diffusers_vq").weights.items() if "attentions" not in name}
    tokenizer = load_tokenizer(write(tmp_path / "vqvae.safetensors", weights))
    assert tokenizer.pixel_range == "unit"
    assert "aMUSEd" in summary(tokenizer) and "32 norm groups" in summary(tokenizer)


def test_a_config_as_old_as_sd_15_gets_the_scale_that_diffusers_gives_it(tmp_path):
    case = load_case("diffusers_kl")
    assert "guessed" not in summary(load_tokenizer(publish(case, tmp_path)))
    del case.config["scaling_factor"], case.config["shift_factor"]
    tokenizer = load_tokenizer(publish(case, tmp_path))
    assert (tokenizer.scale, tokenizer.shift) == (0.18215, 0)
    assert "guessed: scale 0.18215" in summary(tokenizer)


def test_flux1s_single_file_gets_its_scale_but_not_under_another_name(tmp_path):
    weights = {name: w for name, w in load_case("ldm_kl").weights.items() if "quant_conv" not in name}
    for name, axis in (
        ("encoder.conv_out.weight", 0),
        ("encoder.conv_out.bias", 0),
        ("decoder.conv_in.weight", 1),
    ):
        weights[name] = weights[name].repeat(4, axis)
    flux = load_tokenizer(write(tmp_path / "ae.safetensors", weights))
    assert (flux.scale, flux.shift) == (0.3611, 0.1159) and "FLUX.1" in summary(flux)
    assert load_tokenizer(write(tmp_path / "sd3.safetensors", weights)).scale is None


def test_statistics_in_any_config_are_applied_as_sdxls_pipeline_does(tmp_path):
    case, mean, std = load_case("diffusers_kl"), np.arange(6.0), 1 + np.arange(6.0)
    statistics = {"latents_mean": mean.tolist(), "latents_std": std.tolist()}
    case.config |= statistics | {"scaling_factor": 0.5, "shift_factor": None}
    tokenizer = load_tokenizer(publish(case, tmp_path))
    own = {"jaxenc_model": 1, "architecture": {"norm_groups": 8}, "scale": 0.5, **statistics}
    for each in (tokenizer, load_tokenizer(tmp_path, config=write(tmp_path / "own.yaml", own))):
        np.testing.assert_allclose(normalized(each, 3.0), (3 - mean) * 0.5 / std, atol=1e-5)
    stored = PictureEncoder(tokenizer, [(32, 32)]).description["model"]
    assert stored["scale"] is None and stored["latents_mean"] == mean.tolist()
    plain = load_tokenizer(publish(load_case("diffusers_kl"), tmp_path / "plain"))
    np.testing.assert_array_equal(normalized(plain.normalized_as(stored), 3.0), normalized(tokenizer, 3.0))


def test_statistics_of_another_size_are_not_applied(tmp_path):
    case = load_case("wan22")
    case.config |= {"latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
    tokenizer = load_tokenizer(publish(case, tmp_path))
    assert "for 16 channels and the latents have 3" in summary(tokenizer)
    with pytest.raises(RequestError, match="Pass scale="):
        tokenizer.sample(np.zeros(6), jax.random.key(0))


@pytest.mark.parametrize(
    ("statistics", "cause"),
    [({"latents_std": [1, 0, 1]}, "positive"), ({"latents_mean": [1, 2]}, "differ in length: 2 and 3")],
)
def test_impossible_statistics_are_refused(statistics, cause, tmp_path):
    case = load_case("wan22")
    case.config |= statistics
    with pytest.raises(RequestError, match=rf"config\.json: .*{cause}"):
        load_tokenizer(publish(case, tmp_path))
