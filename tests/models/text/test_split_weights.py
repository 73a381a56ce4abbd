"""Shards without their index, named by the first of them, as musubi-tuner's users keep a text encoder."""

import pytest
from language_models import write_case
from safetensors.numpy import load_file, save_file

from jaxenc.errors import RequestError
from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.text.settings import TextSettings


def identity(root, *weights):
    settings = TextSettings(text_model=str(root), text_weights=tuple(map(str, weights)))
    return load_text_encoder(settings, precision="exact", store_dtype=None).identity


def test_one_shard_names_them_all(tmp_path):
    root = write_case("z_image", tmp_path / "pipeline")
    weights = sorted(load_file(root / "text_encoder" / "model.safetensors").items())
    first, second = (tmp_path / f"qwen-0000{number}-of-00002.safetensors" for number in (1, 2))
    save_file(dict(weights[::2]), first)
    with pytest.raises(RequestError, match=f"there is no {second.name}"):
        identity(root, first)
    save_file(dict(weights[1::2]), second)
    assert identity(root, first) == identity(root, second) == identity(root)
