"""musubi-tuner's side of check_caches.py, which runs it in that trainer's environment."""

import argparse
import contextlib
import importlib
import io
import json
import logging
import multiprocessing
import pickle
import re
import sys
import types
from pathlib import Path
from unittest import mock

import toml
import torch
import transformers
from safetensors.torch import save_file

CPU = torch.device("cpu")
SMALL = {
    "resolution": 256,
    "in_channels": 3,
    "ch": 32,
    "out_ch": 3,
    "ch_mult": [1, 1, 2, 2],
    "num_res_blocks": 1,
}
WAN = {"z_dim": 16, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "temperal_downsample": [False, True, True]}
ZIMAGE = {"block_out_channels": [32, 32, 64, 64], "latent_channels": 16, "layers_per_block": 1}
ZIMAGE |= {
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
ZIMAGE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}


def theirs(name):
    return importlib.import_module(f"musubi_tuner.{name}")


def seeded(model):
    """The same weights in both steps, and none left at zero."""
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            is_matrix = weight.squeeze().ndim > 1
            noise = torch.randn_like(weight) * (weight[0].numel() ** -0.5 if is_matrix else 0.1)
            weight.copy_(noise + (not is_matrix and not name.endswith(("bias", "mean"))))
    return model.eval()


def autoencoder(trainer):
    if trainer == "wan":
        module = theirs("wan.modules.vae")
        with mock.patch.object(module, "_video_vae", lambda **_: seeded(module.WanVAE_(dim=8, **WAN))):
            return module.WanVAE(device=CPU)
    if trainer in ("qwen_image", "krea2"):
        return seeded(
            theirs("qwen_image.qwen_image_autoencoder_kl").AutoencoderKLQwenImage(base_dim=8, **WAN)
        )
    if trainer == "zimage":
        return seeded(theirs("zimage.zimage_autoencoder").AutoencoderKL(**ZIMAGE))
    if trainer == "flux_kontext":
        module = theirs("flux.flux_models")
        sizes = module.AutoEncoderParams(**SMALL, z_channels=16, scale_factor=0.3611, shift_factor=0.1159)
        model = seeded(module.AutoEncoder(sizes))
        model.encoder.conv_out.bias[16:] -= 10  # The log-variance, so that the noise can't hide a wrong mean.
        return model
    module = theirs("flux_2.flux2_models" if trainer == "flux_2" else "ideogram4.ideogram4_autoencoder")
    return seeded(module.AutoEncoder(types.SimpleNamespace(**SMALL, z_channels=32)))


def umt5():
    return seeded(theirs("wan.modules.t5").T5Encoder(64, 24, 15, 20, 3, 2, 32, shared_pos=False))


def save_models(folder):
    qwen = autoencoder("qwen_image")
    statistics = {"latents_mean": qwen.latents_mean, "latents_std": qwen.latents_std}
    for name, model, config in (
        ("qwen", qwen, {"_class_name": "AutoencoderKLQwenImage", "base_dim": 8, **WAN, **statistics}),
        ("zimage", autoencoder("zimage"), {"_class_name": "AutoencoderKL", **ZIMAGE}),
    ):
        (folder / "vae" / name).mkdir(parents=True, exist_ok=True)
        (folder / "vae" / name / "config.json").write_text(json.dumps(config))
        save_file(model.state_dict(), folder / "vae" / name / "diffusion_pytorch_model.safetensors")
    torch.save(autoencoder("wan").model.state_dict(), folder / "vae/wan.pth")
    save_file(autoencoder("flux_kontext").state_dict(), folder / "vae/flux1.safetensors")
    save_file(autoencoder("flux_2").state_dict(), folder / "vae/flux2.safetensors")
    torch.save(umt5().state_dict(), folder / "umt5.pth")


def language_model(folder):
    """The text tower. The seeded checkpoints have no vision tower, and no head."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    config = json.loads((folder / "text_encoder/config.json").read_text())
    text = config.get("text_config", config)
    if rope := text.pop("rope_parameters", None):  # transformers 5's spelling.
        text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"mrope_interleaved": True}}
    config = transformers.AutoConfig.for_model(**config)
    kind = {"qwen3": "Qwen3ForCausalLM", "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration"}
    kind |= {"qwen3_vl": "Qwen3VLForConditionalGeneration", "mistral3": "Mistral3ForConditionalGeneration"}
    model = getattr(transformers, kind[config.model_type]).from_pretrained(
        folder / "text_encoder", config=config
    )
    return tokenizer, model.eval()


def text_cacher(job, architecture):
    """Each trainer's own function, with the seeded encoder in the place of the published one."""
    trainer, folder = job["trainer"], Path(job["models"], job["text"])
    save = theirs(f"{trainer}_cache_text_encoder_outputs").encode_and_save_batch
    if trainer == "wan":
        module = theirs("wan.modules.t5")
        with mock.patch.object(
            module, "umt5_xxl", lambda **_: module.T5Encoder(64, 24, 15, 20, 3, 2, 32, False)
        ):
            paths = {"weight_path": f"{job['models']}/umt5.pth", "tokenizer_path": str(folder / "tokenizer")}
            encoder = module.T5EncoderModel(512, torch.float32, CPU, **paths)
        return lambda batch: save(encoder, batch, CPU, None)
    if trainer == "flux_kontext":
        t5 = transformers.T5EncoderModel.from_pretrained(folder / "text_encoder_2")
        clip = transformers.CLIPTextModel.from_pretrained(folder / "text_encoder")
        first, second = (
            transformers.AutoTokenizer.from_pretrained(folder / f"tokenizer{n}") for n in ("_2", "")
        )
        return lambda batch: save(first, t5, second, clip, batch, CPU)
    tokenizer, model = language_model(folder)
    if trainer == "zimage":
        return lambda batch: save(tokenizer, model, batch, CPU)
    if trainer == "qwen_image":
        return lambda batch: save(tokenizer, model, None, "original", batch, CPU, None)
    if trainer == "krea2":
        encoder = theirs("krea2.krea2_encoder").Qwen3VLConditioner(model, tokenizer, tokenizer)
        return lambda batch: save(encoder, batch)
    if trainer == "ideogram4":
        return lambda batch: save(tokenizer, model.model, batch, CPU, "float32", False, False)
    module = theirs("flux_2.flux2_utils")
    encoder = module.Qwen3Embedder(tokenizer, model)
    if job["text"] == "dev":  # Its constructor builds the published model.
        encoder = module.Mistral3Embedder.__new__(module.Mistral3Embedder)
        torch.nn.Module.__init__(encoder)
        encoder.mistral3, encoder.tokenizer = model, tokenizer
    return lambda batch: save(encoder, batch, CPU, architecture)


def parsed(job):
    """The trainer and its arguments, as its script's `main` has them when it starts to train."""
    found = []
    base = theirs("training.trainer_base").NetworkTrainer
    with (
        mock.patch.object(base, "train", lambda *both: found.extend(both)),
        mock.patch("sys.argv", ["", *job["printed"]]),
    ):
        theirs(f"{job['trainer']}_train_network").main()
    if job["trainer"] in ("flux_2", "qwen_image"):  # Their architecture depends on a flag.
        found[0].handle_model_specific_args(found[1])
    return found


def datasets(config, architecture, *, training):
    utils = theirs("dataset.config_utils")
    generator = utils.BlueprintGenerator(utils.ConfigSanitizer())
    blueprint = generator.generate(
        utils.load_user_config(config), argparse.Namespace(), architecture=architecture
    )
    epoch = multiprocessing.Value("i", 0)
    return utils.generate_dataset_group_by_blueprint(blueprint.dataset_group, training, shared_epoch=epoch)


def epoch(config, architecture):
    samples = []
    for dataset in datasets(config, architecture, training=True).datasets:
        manager = dataset.batch_manager
        for index, (bucket, position) in enumerate(manager.bucket_batch_indices):
            batch = {name: it[0].float().numpy() for name, it in dataset[index].items() if it is not None}
            item = manager.buckets[bucket][position]
            batch["bucket"] = torch.tensor(bucket[:2]).numpy()
            samples.append(batch | {"picture": re.search(r"p\d", item.item_key)[0]})
    return samples


def own_cache(job, trainer, seed):
    """Returns its TOML."""
    own, listed = Path(job["folder"], "own"), []
    for folder in own.glob("*_thing"):
        repeats = int(folder.name.partition("_")[0])
        dataset = {"image_directory": str(folder), "num_repeats": repeats}
        if "--frames=5" in job["flags"]:
            dataset = {"video_directory": str(folder), "num_repeats": repeats, "target_frames": [5]}
        if (controls := own / f"controls-{repeats}").exists():
            dataset["control_directory"] = str(controls)
        listed.append(dataset)
    general = {"resolution": 64, "enable_bucket": True, "caption_extension": ".txt"}
    (own / "own.toml").write_text(toml.dumps({"general": general, "datasets": listed}))
    vae, full = autoencoder(job["trainer"]), trainer.architecture_full_name
    save, save_text = theirs(f"{job['trainer']}_cache_latents").encode_and_save_batch, text_cacher(job, full)
    before = {"wan": [None, "--first_frame" in job["flags"]]}.get(job["trainer"], [])
    after = {"flux_2": [full], "qwen_image": [False]}.get(job["trainer"], [])
    torch.manual_seed(seed)
    for dataset in datasets(own / "own.toml", trainer.architecture, training=False).datasets:
        for _, batch in dataset.retrieve_latent_cache_batches(2):
            save(vae, *before, batch, *after)
        for batch in dataset.retrieve_text_encoder_output_cache_batches(2):
            save_text(batch)
    return own / "own.toml"


def draw(job):
    trainer, arguments = parsed(job)
    drawn = {"exported": epoch(arguments.dataset_config, trainer.architecture)}
    for seed, side in enumerate(("own", "again")):
        drawn[side] = epoch(own_cache(job, trainer, seed), trainer.architecture)
    Path(job["folder"], "drawn").write_bytes(pickle.dumps(drawn))


if __name__ == "__main__":
    checkout, step, path = sys.argv[1:]
    sys.path.insert(0, f"{checkout}/src")
    torch.cuda.current_device = lambda: CPU  # Wan's T5 asks on import.
    torch.set_grad_enabled(False)
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()):
        if step == "models":
            save_models(Path(path))
        else:
            for each in json.loads(Path(path).read_text()).values():
                draw(each)
