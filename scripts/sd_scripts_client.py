"""sd-scripts' side of check_caches.py, which runs it in that trainer's environment."""

import importlib
import json
import logging
import os
import pickle
import random
import re
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import diffusers
import toml
import torch
import transformers
from safetensors.torch import load_file, save_file

SMALL = {"block_out_channels": [32, 32, 64, 64], "layers_per_block": 1}
SMALL |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
SD3 = {"latent_channels": 16, "scaling_factor": 1.5305, "shift_factor": 0.0609}
TRAINERS = {
    "sd": "NetworkTrainer",
    "sdxl": "SdxlNetworkTrainer",
    "sd3": "Sd3NetworkTrainer",
    "flux": "FluxNetworkTrainer",
}
CLIP_L, CLIP_G = "openai_clip-vit-large-patch14", "laion_CLIP-ViT-bigG-14-laion2B-39B-b160k"
T5 = "google_t5-v1_1-xxl"
# The names under which it looks for tokenizers in --tokenizer_cache_dir, in the pipeline's order.
TOKENIZERS = {"sd": [CLIP_L], "sdxl": [CLIP_L, CLIP_G], "sd3": [CLIP_L, CLIP_G, T5], "flux": [CLIP_L, T5]}
SUFFIXES = ("", "_2", "_3")
ONE_PROCESS = types.SimpleNamespace(
    num_processes=1, process_index=0, device="cpu", wait_for_everyone=lambda: None
)
EPOCHS = 12
"""Enough to draw each picture and its mirror."""


def theirs(name):
    return importlib.import_module(f"library.{name}")


def flux_autoencoder():
    module = theirs("flux_models")
    return module.AutoEncoder(module.AutoEncoderParams(256, 3, 32, 3, [1, 1, 2, 2], 1, 16, 0.3611, 0.1159))


def save_models(folder):
    torch.manual_seed(0)
    sd, sd3, flux = (
        diffusers.AutoencoderKL(**SMALL),
        diffusers.AutoencoderKL(**SMALL, **SD3),
        flux_autoencoder(),
    )
    for last in (sd.quant_conv, sd3.quant_conv, flux.encoder.conv_out):
        last.bias[len(last.bias) // 2 :] -= 12  # The log-variance, so that the noise can't hide a wrong mean.
    sd.save_pretrained(folder / "vae/sd")
    sd3.save_pretrained(folder / "vae/sd3")
    save_file(flux.state_dict(), folder / "vae/flux1.safetensors")
    first = folder / "sdxl/text_encoder"  # sd-scripts takes its layer 11, as the one before last.
    config = transformers.CLIPTextConfig.from_pretrained(first, num_hidden_layers=12)
    transformers.CLIPTextModel(config).save_pretrained(first)


def autoencoder(job):
    path = Path(job["models"], "vae", job["autoencoder"])
    if job["trainer"] == "flux":
        model = flux_autoencoder()
        model.load_state_dict(load_file(path))
        return model
    model = diffusers.AutoencoderKL.from_pretrained(path)
    if job["trainer"] == "sd3":  # Its own class has one size. This gives a raw sample, as that does.
        return types.SimpleNamespace(
            device=model.device, dtype=model.dtype, encode=lambda x: model.encode(x).latent_dist.sample()
        )
    return model


def text_encoders(job):
    plain, projected = transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection
    t5 = transformers.T5EncoderModel
    kinds = {"sdxl": [plain, projected], "sd3": [projected, projected, t5], "flux": [plain, t5]}[
        job["trainer"]
    ]
    folder = Path(job["models"], job["text"])
    return [
        kind.from_pretrained(folder / f"text_encoder{n}") for kind, n in zip(kinds, SUFFIXES, strict=False)
    ]


def epochs(job, config, *, has_models):
    """The steps of its `train`, up to the first batch. Without models, a miss in the cache is an error."""
    name, base, utils = job["trainer"], theirs("strategy_base"), theirs("config_util")
    script = importlib.import_module("train_network" if name == "sd" else f"{name}_train_network")
    tokenizers = Path(job["folder"], "tokenizers")
    for wanted, n in zip(TOKENIZERS[name], SUFFIXES, strict=False):
        shutil.copytree(
            Path(job["models"], job["text"], f"tokenizer{n}"), tokenizers / wanted, dirs_exist_ok=True
        )
    arguments = script.setup_parser().parse_args([*job["printed"], f"--tokenizer_cache_dir={tokenizers}"])
    theirs("train_util").verify_training_args(arguments)
    theirs("train_util").prepare_dataset_args(arguments, True)
    trainer = getattr(script, TRAINERS[name])()
    with mock.patch.object(
        theirs("flux_utils"), "analyze_checkpoint_state", lambda _: (False, False, None, None)
    ):
        base.TokenizeStrategy._strategy = trainer.get_tokenize_strategy(arguments)
    base.LatentsCachingStrategy._strategy = trainer.get_latents_caching_strategy(arguments)
    generator = utils.BlueprintGenerator(utils.ConfigSanitizer(True, True, False, True))
    blueprint = generator.generate(utils.load_user_config(config or arguments.dataset_config), arguments)
    group, _ = utils.generate_dataset_group_by_blueprint(blueprint.dataset_group)
    assert group.is_latent_cacheable()
    if config is None:
        trainer.assert_extra_args(arguments, group, None)
    else:  # Its LoRA script for SD asks for steps of 64 px, and these pictures are smaller.
        with mock.patch.object(group, "verify_bucket_reso_steps"):
            trainer.assert_extra_args(arguments, group, None)
    group.new_cache_latents(autoencoder(job) if has_models else None, ONE_PROCESS)
    base.TextEncodingStrategy._strategy = trainer.get_text_encoding_strategy(arguments)
    base.TextEncoderOutputsCachingStrategy._strategy = trainer.get_text_encoder_outputs_caching_strategy(
        arguments
    )
    if base.TextEncoderOutputsCachingStrategy._strategy:
        group.new_cache_text_encoder_outputs(text_encoders(job) if has_models else None, ONE_PROCESS)
    group.set_current_strategies()
    random.seed(0)
    return [
        sample(dataset, index)
        for _ in range(EPOCHS)
        for dataset in group.datasets
        for index in range(len(dataset))
    ]


def sample(dataset, index):
    batch, place = dataset[index], dataset.buckets_indices[index]
    key = dataset.bucket_manager.buckets[place.bucket_index][place.batch_index]
    names = ("latents", "alpha_masks", "original_sizes_hw", "crop_top_lefts", "target_sizes_hw")
    tensors = {name: batch[name] for name in names if batch[name] is not None}
    for name, listed in (("text", batch["text_encoder_outputs_list"]), ("ids", batch["input_ids_list"])):
        tensors |= {f"{name}[{n}]": tensor for n, tensor in enumerate(listed or ())}
    arrays = {name: tensor[0].float().numpy() for name, tensor in tensors.items()}
    return arrays | {"picture": re.search(r"p\d", os.path.basename(key))[0], "flipped": batch["flippeds"][0]}


def draw(job):
    own, drawn = Path(job["folder"], "own"), {"exported": epochs(job, None, has_models=False)}
    general = {"enable_bucket": True, "resolution": 64, "min_bucket_reso": 32, "max_bucket_reso": 128}
    general |= {
        "bucket_reso_steps": 32,
        "caption_extension": ".txt",
        "flip_aug": "--views=mirror" in job["flags"],
    }
    subsets = theirs("config_util").generate_dreambooth_subsets_config_by_subdirs(str(own))
    subsets = [subset | {"alpha_mask": "--alpha_mask" in job["flags"]} for subset in subsets]
    (own / "own.toml").write_text(toml.dumps({"general": general, "datasets": [{"subsets": subsets}]}))
    for seed, side in enumerate(("own", "again")):
        for stale in own.rglob("*.npz"):
            stale.unlink()
        torch.manual_seed(seed)
        drawn[side] = epochs(job, own / "own.toml", has_models=True)
    Path(job["folder"], "drawn").write_bytes(pickle.dumps(drawn))


if __name__ == "__main__":
    checkout, step, path = sys.argv[1:]
    sys.path.insert(0, checkout)
    torch.set_grad_enabled(False)
    logging.disable(logging.WARNING)
    if step == "models":
        save_models(Path(path))
    else:
        for each in json.loads(Path(path).read_text()).values():
            draw(each)
