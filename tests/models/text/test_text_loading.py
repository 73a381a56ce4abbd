"""Text models' files: the layouts that load, those that are refused, and what is fetched and held."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from model_files import torch_bytes
from safetensors.numpy import load_file, save_file
from text_models import write_case, write_json, write_t5, write_t5_tokenizer

from jaxenc.errors import RequestError, SampleError
from jaxenc.models.encoders import text as text_encoder
from jaxenc.models.encoders.protocol import CutSample
from jaxenc.models.encoders.text import files_to_ship, load_text_encoder
from jaxenc.models.loading.resolve import find_files
from jaxenc.models.text.settings import TextSettings


def load(path, precision="exact", weights=True, **flags):
    settings = TextSettings(text_model=str(path), **flags)
    return load_text_encoder(settings, precision=precision, store_dtype=None, weights=weights)


def params(encoder):
    return jax.tree.leaves(encoder.step(encoder.expected_items[0], "cpu").params)


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def take_weights(folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return weights


def write_shards(folder, weights, index="model.safetensors.index.json"):
    """The decoder's weights get a shard of their own."""
    places = {name: 2 if name.startswith("decoder") else n % 2 for n, name in enumerate(weights)}
    for shard in set(places.values()):
        held = {name: weights[name] for name in weights if places[name] == shard}
        save_file(held, folder / f"model-{shard}-of-3.safetensors")
    write_json(folder / index, {"weight_map": {n: f"model-{s}-of-3.safetensors" for n, s in places.items()}})


@pytest.fixture
def t5(tmp_path):
    write_t5(tmp_path / "t5")
    write_t5_tokenizer(tmp_path / "t5")
    return tmp_path / "t5"


LAYOUTS = {
    "shards": write_shards,
    "a variant's shards": lambda folder, w: write_shards(folder, w, "model.safetensors.index.fp16.json"),
    "torch": lambda folder, w: (folder / "pytorch_model.bin").write_bytes(torch_bytes(w)),
    "an untied embedding": lambda folder, w: save_file(
        w | {"encoder.embed_tokens.weight": w["shared.weight"], "shared.weight": -w["shared.weight"]},
        folder / "model.safetensors",
    ),
    "another name": lambda folder, w: save_file(w, folder / "t5xxl.safetensors"),
    "the embedding's other name": lambda folder, w: save_file(
        {name.replace("shared", "encoder.embed_tokens"): w[name] for name in w}, folder / "model.safetensors"
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_model(t5, layout):
    before = load(t5)
    unused = dict.fromkeys(("decoder.block.0.weight", "lm_head.weight"), np.ones(2, np.float32))
    LAYOUTS[layout](t5, take_weights(t5) | unused)
    after = load(t5)
    assert after.identity == before.identity
    for ours, theirs in zip(params(after), params(before), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_whole_clip_model_gives_its_text_tower(tmp_path):
    before = load(write_case("clip", tmp_path))
    write_json(
        tmp_path / "config.json",
        {"model_type": "clip", "text_config": json.loads((tmp_path / "config.json").read_text())},
    )
    others = {"logit_scale": np.ones(1), "vision_model.post_layernorm.bias": np.ones(2)}
    others["text_model.embeddings.position_ids"] = np.arange(77)
    save_file(take_weights(tmp_path) | others, tmp_path / "model.safetensors")
    assert load(tmp_path).identity == before.identity


def test_byt5_may_be_named_by_the_models_config_alone(tmp_path):
    before = load(write_case("byt5", tmp_path))
    write_json(tmp_path / "tokenizer_config.json", {})
    edit_json(tmp_path / "config.json", tokenizer_class="ByT5Tokenizer")
    assert load(tmp_path).identity == before.identity


def test_a_pipelines_encoder_finds_its_tokenizer(t5, tmp_path):
    flux = write_case("flux1", tmp_path / "flux")
    assert load(flux / "text_encoder_2").identity == load(t5).identity
    assert load(flux / "text_encoder_2" / "model.safetensors").identity == load(t5).identity
    assert load(flux / "model_index.json").identity == load(flux).identity


def test_whatever_changes_the_output_changes_the_identity(t5):
    flags = [{}, {"text_length": 9}, {"text_layer": 1}, {"text_field": "alt"}, {"precision": "fast"}]
    identities = [load(t5, **some).identity for some in flags]
    edit_json(t5 / "config.json", layer_norm_epsilon=1e-3)
    identities.append(load(t5).identity)
    edit_json(t5 / "tokenizer_config.json", eos_token="<unk>")
    identities.append(load(t5).identity)
    weights = take_weights(t5)
    weights["shared.weight"][5, 5] += 1e-6
    save_file(weights, t5 / "model.safetensors")
    identities.append(load(t5).identity)
    assert len(set(map(json.dumps, identities))) == len(identities)


def test_narrow_weights_stay_narrow_and_aligned(t5):
    wide = load(t5)
    assert load(t5, "fast").weight_bytes < 0.55 * wide.weight_bytes
    save_file(
        {n: w.astype(ml_dtypes.bfloat16) for n, w in take_weights(t5).items()}, t5 / "model.safetensors"
    )
    assert load(t5).weight_bytes < 0.55 * wide.weight_bytes
    assert all(leaf.ctypes.data % 64 == 0 for leaf in params(load(t5)))


def test_layers_of_different_types_lose_nothing(t5):
    weights = {n: w.astype(np.float16) if ".block.0." in n else w for n, w in take_weights(t5).items()}
    save_file(weights, t5 / "model.safetensors")
    mixed = params(load(t5))
    save_file({name: w.astype(np.float32) for name, w in weights.items()}, t5 / "model.safetensors")
    for ours, theirs in zip(mixed, params(load(t5)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_only_what_is_needed_is_fetched_or_shipped(tmp_path, monkeypatch):
    root = write_case("flux1", tmp_path / "flux")
    folder = root / "text_encoder_2"
    write_shards(folder, take_weights(folder) | {"decoder.x": np.ones(2)})
    spare = [
        "text_encoder/pytorch_model.bin",
        "text_encoder/model.fp16.safetensors",
        "tokenizer_2/spiece.model",
    ]
    for name in spare:
        (root / name).write_text("unread")
    spare += ["text_encoder_2/model-2-of-3.safetensors", "transformer/config.json"]
    needed = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()} - set(spare)
    assert set(files_to_ship(TextSettings(text_model=str(root)))[1]) == needed
    assert files_to_ship(TextSettings(text_model="google/flan-t5-small")) is None

    path, shipped = files_to_ship(TextSettings(text_model=str(folder)))
    for name, local in shipped.items():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(local, tmp_path / "copy" / name)
    assert load(tmp_path / "copy" / path).identity == load(folder).identity

    (files, path), fetched = find_files(str(root)), set()
    watched = dataclasses.replace(files, fetch=lambda name: fetched.add(name) or files.fetch(name))
    monkeypatch.setattr(text_encoder, "find_files", lambda _: (watched, path))
    outline = load(root, "fast", weights=False)
    assert fetched == {
        str(root / name) for name in needed if not name.endswith((".safetensors", "index.json"))
    } | {str(root / "model_index.json")}
    whole = load(root, "fast")
    assert fetched == {str(root / name) for name in needed}
    assert [(x.shape, x.dtype) for x in params(outline)] == [(x.shape, x.dtype) for x in params(whole)]


def _with_weights(change):
    return lambda folder: save_file(change(take_weights(folder)), folder / "model.safetensors")


def _without_a_shard(folder):
    write_shards(folder, take_weights(folder))
    (folder / "model-1-of-3.safetensors").unlink()


NORM = "encoder.final_layer_norm.weight"
FAULTS = {
    f"missing weights: {NORM}": _with_weights(lambda w: {name: w[name] for name in w if name != NORM}),
    "unexpected weights: encoder.block.1": lambda folder: edit_json(folder / "config.json", num_layers=1),
    "missing weights: encoder.block.1.layer.0.SelfAttention.relative": lambda folder: edit_json(
        folder / "config.json", model_type="umt5"
    ),
    "by config.json it should be": lambda folder: edit_json(folder / "config.json", d_ff=21),
    "non-finite": _with_weights(lambda w: w | {NORM: w[NORM] * np.inf}),
    "is int8": _with_weights(lambda w: w | {NORM: w[NORM].astype(np.int8)}),
    "float8.*quantized weights are not supported": _with_weights(
        lambda w: w | {NORM: w[NORM].astype(ml_dtypes.float8_e4m3fn)}
    ),
    "lists model-1-of-3": _without_a_shard,
    "no model.safetensors": take_weights,
    "Git LFS": lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
    "model type is bert": lambda folder: edit_json(folder / "config.json", model_type="bert"),
    "activation mish": lambda folder: edit_json(folder / "config.json", dense_act_fn="mish"),
    "'8' is not a valid": lambda folder: edit_json(folder / "config.json", num_heads="8"),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "no tokenizer.json or spiece.model": lambda folder: (folder / "tokenizer.json").unlink(),
    "no SentencePiece model": lambda folder: (folder / "tokenizer.json").rename(folder / "spiece.model"),
    "tokenizer can't be read": lambda folder: write_json(folder / "tokenizer.json", {"model": {}}),
    "more tokens than the model's 20": lambda folder: write_t5(folder, vocab_size=20),
    "padding_side is left": lambda folder: edit_json(folder / "tokenizer_config.json", padding_side="left"),
    "SanaPipeline is not supported": lambda folder: write_json(
        folder / "model_index.json", {"_class_name": "SanaPipeline"}
    ),
    "needs the folder text_encoder": lambda folder: write_json(
        folder / "model_index.json", {"_class_name": "WanPipeline"}
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(t5, message):
    FAULTS[message](t5)
    with pytest.raises(RequestError, match=message):
        load(t5)


def test_impossible_flags_are_refused(tmp_path):
    write_case("sd1", tmp_path)
    for flags in ({"text_length": 78}, {"text_length": 1}, {"text_layer": 4}, {"text_layer": -5}):
        with pytest.raises(RequestError, match=f"--{next(iter(flags))}="):
            load(tmp_path, **flags)
    with pytest.raises(RequestError, match="--text_layer has no effect without --text_model"):
        TextSettings(text_layer=0)


def prepare(encoder, caption):
    sample = CutSample([], {"caption": caption}.get, [])
    (task,) = encoder.prepare(sample)
    return task.items[0].tolist(), [note.name for note in sample.notes]


def test_odd_captions(t5):
    encoder = load(t5, text_length=4)
    empty = encoder.constants[0].items[0].tolist()
    assert prepare(encoder, "") == (empty, [])
    assert prepare(encoder, None) == prepare(encoder, float("nan")) == (empty, ["missing_captions"])
    assert prepare(encoder, "a cat on") == (prepare(encoder, "a cat on the")[0], [])
    assert prepare(encoder, "a cat on the")[1] == ["truncated_captions"]
    assert prepare(encoder, b"a cat") == prepare(encoder, "a cat")
    assert prepare(encoder, np.int64(2)) == prepare(encoder, "2")
    assert prepare(encoder, "a\ud83d") == prepare(encoder, "a\ufffd")
    with pytest.raises(SampleError, match="not UTF-8"):
        prepare(encoder, b"\xff")


def test_an_added_token_without_an_embedding_skips_its_sample(t5):
    write_json(t5 / "added_tokens.json", {f"<{n}>": 100 + n for n in range(30)})
    with pytest.raises(SampleError, match="has only 64"):
        prepare(load(t5), "a <29>")


def test_clips_limit_is_told_from_t5s(tmp_path):
    encoder = load(write_case("flux1", tmp_path))
    assert prepare(encoder, "cat " * 100)[1] == ["truncated_captions"]
    assert prepare(encoder, "cat " * 600)[1] == ["truncated_captions", "truncated_for_t5"]


def test_a_loader_needs_no_jax(t5):
    encoder = load(t5)
    program = (
        "import pickle, sys; prepare = pickle.load(sys.stdin.buffer);"
        "print(prepare.task('a cat', []).items[0].tolist(), 'jax' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(encoder.prepare))
    assert printed.decode().strip() == f"{prepare(encoder, 'a cat')[0]} False"


def described(folder, **flags):
    settings = TextSettings(text_model=str(folder), **flags)
    return load_text_encoder(settings, precision="exact", store_dtype=None).description["text_model"]


@pytest.mark.parametrize(
    ("vae", "name", "tokens"),
    [({"scaling_factor": 0.13025}, "PixArt-Sigma", 300), ({"scaling_factor": 0.18215}, "PixArt-alpha", 120)],
)
def test_pixart_is_told_by_its_autoencoder(vae, name, tokens, tmp_path):
    write_json(write_case("pixart_alpha", tmp_path) / "vae" / "config.json", vae)
    model = described(tmp_path)
    assert (model["pipeline"], model["fields"]["caption_embedding"]["length"]) == (name, tokens)
    (tmp_path / "vae" / "config.json").unlink()
    with pytest.raises(RequestError, match="Give --text_length"):
        described(tmp_path)
    assert described(tmp_path, text_length=50)["fields"]["caption_embedding"]["length"] == 50


def test_googles_umt5_names_only_its_class(tmp_path):
    want = described(write_case("umt5_layer", tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    del config["model_type"]
    write_json(tmp_path / "config.json", config | {"architectures": ["UMT5ForConditionalGeneration"]})
    assert described(tmp_path) == want


@pytest.mark.parametrize(
    ("case", "name"),
    [("umt5_layer", "tokenizer.json"), ("t5_spiece", "spiece.model"), ("clip", "merges.txt")],
)
def test_a_git_lfs_pointer_is_named(case, name, tmp_path):
    (write_case(case, tmp_path) / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(RequestError, match=f"{name}: this is a Git LFS pointer"):
        described(tmp_path)


def test_only_a_spiece_model_needs_sentencepiece(t5, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert described(t5)["weights_hash"]
    with pytest.raises(RequestError, match=r"spiece\.model: .*sentencepiece.*jaxenc\[text\]"):
        described(write_case("t5_spiece", tmp_path / "other"))
