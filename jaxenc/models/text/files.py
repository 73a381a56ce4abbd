"""Finds a text model's configs, tokenizers and weights. It fetches only what says where the rest is."""

import dataclasses
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.models.loading.files import Files, Folder, all_shards, errors_naming, first_few
from jaxenc.models.loading.presets import PRESETS
from jaxenc.models.text.pipelines import (
    PIPELINES,
    PIXART_ALPHA,
    PIXART_SIGMA,
    Component,
    Pipeline,
    find_pipeline,
)
from jaxenc.models.text.protocol import TextArchitecture
from jaxenc.models.text.table import ARCHITECTURES

_CLASS_NAME = re.compile(r"\b(\w+?)(Model|EncoderModel|ForConditionalGeneration)\b")
_TOKENIZER_CLASS = re.compile(r"\b(?!Auto)\w+Tokenizer")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer_config.json")
# As transformers chooses, and then its variants: full precision first, and safetensors before pickles.
_USUAL_WEIGHTS = [
    name.format(variant)
    for variant in ("", ".fp32", ".bf16", ".fp16")
    for name in (
        "model{}.safetensors",
        "model.safetensors.index{}.json",
        "model{}.safetensors.index.json",
        "pytorch_model{}.bin",
        "pytorch_model.bin.index{}.json",
        "pytorch_model{}.bin.index.json",
    )
]
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# What scaled float8, bitsandbytes, GPTQ, AWQ and quanto store beside a weight, or in its place.
_QUANTIZED = re.compile(
    r"(^|\.)(scaled_fp8|comfy_quant|scale_weight|weight_scale(_inv)?|absmax|SCB|qweight|weight_packed|_scale)$"
)
UNQUANTIZED = "Use the original weights, in bfloat16, float16 or float32"


@dataclasses.dataclass(frozen=True)
class ComponentFiles:
    component: Component
    config: dict[str, Any]
    folder: Folder
    tokenizer: Folder
    named_weights: tuple[Folder, str] | None = None
    """A folder and a file in it, if the user named one."""
    tokenizer_class: str | None = None
    """As the pipeline names it."""

    @property
    def weights_folder(self) -> Folder:
        return self.named_weights[0] if self.named_weights else self.folder

    def architecture(self) -> TextArchitecture:
        with errors_naming((self.folder / "config.json").label):
            try:
                return ARCHITECTURES[self.component.architecture].from_json(self.config, self.component)
            except (AttributeError, TypeError, ValueError) as error:
                raise RequestError(f"a setting has the wrong type ({error}).") from error

    def weights(self, is_unused: Callable[[str], bool]) -> list[str]:
        """The files in `weights_folder` with the weights. Shards that hold only unused ones are left out."""
        folder = self.weights_folder
        entries = folder.entries()
        usual = (name for name in _USUAL_WEIGHTS if name in entries)
        name = self.named_weights[1] if self.named_weights else next(usual, None)
        if name is None:
            found = [entry for entry in entries if entry.endswith(_WEIGHTS_SUFFIXES)]
            if len(found) != 1 or re.search(r"-\d+-of-\d+", found[0]):
                raise RequestError(
                    f"{folder.label}: no model.safetensors or pytorch_model.bin, and no index of their "
                    f"shards. It holds {first_few(entries)}."
                )
            name = found[0]
        if name.lower().endswith(".gguf"):
            raise RequestError(f"{(folder / name).label}: GGUF files are not supported. {UNQUANTIZED}.")
        if not name.endswith(".json"):
            return all_shards(name)
        shards = folder.read_json(name).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise RequestError(f"{(folder / name).label}: this index has no valid weight_map.")
        refuse_quantized(shards, folder.label)
        needed = sorted({shard for weight, shard in shards.items() if not is_unused(weight)})
        if missing := [shard for shard in needed if shard not in entries]:
            raise RequestError(f"{folder.label}: {name} lists {first_few(missing)}, which it doesn't hold.")
        return needed


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    root: Folder
    pipeline: Pipeline
    components: list[ComponentFiles]


def refuse_quantized(names: Iterable[str], label: str) -> None:
    if name := next(filter(_QUANTIZED.search, names), None):
        raise RequestError(
            f"{label}: it holds {name}, and quantized weights are not supported. {UNQUANTIZED}."
        )


def find_text_model(files: Files, path: str, weights: Sequence[tuple[Files, str]] = ()) -> ModelFiles:
    """`path` is a pipeline's folder or an encoder's, or a file in one. `weights` replace their own."""
    found = _find(files, path)
    if not weights:
        for each in found.components:
            configs = (each.config, each.config.get("text_config"))
            stated = (config.get("quantization_config") for config in configs if isinstance(config, dict))
            if quantization := next(filter(None, stated), None):
                method = isinstance(quantization, dict) and quantization.get("quant_method")
                raise RequestError(
                    f"{each.folder.label}: quantized weights ({method or 'by its quantization_config'}) are "
                    f"not supported. {UNQUANTIZED}; --text_weights takes them as one file."
                )
        return found
    if len(weights) != len(found.components):
        raise RequestError(
            f"--text_weights: give one file for each encoder of {found.root.label}, in order: "
            f"{', '.join(each.component.architecture for each in found.components)}."
        )
    components = []
    for each, (tree, file) in zip(found.components, weights, strict=True):
        folder, name = Folder(tree, posixpath.dirname(file)), posixpath.basename(file)
        if name not in folder.entries():
            raise RequestError(f"--text_weights: {tree.label(file)} is not a file.")
        components.append(dataclasses.replace(each, named_weights=(folder, name)))
    return dataclasses.replace(found, components=components)


def _find(files: Files, path: str) -> ModelFiles:
    root, named = Folder(files, path), None
    if path and not root.entries():
        root, named = Folder(files, posixpath.dirname(path)), posixpath.basename(path)
        if named not in root.entries():
            raise RequestError(
                f"{files.label(path)}: no such folder. A text model is a folder with its config and "
                "tokenizer: a local one, one in a bucket, or a repository on the Hub."
            )
        if named in ("config.json", "model_index.json"):
            named = None
    if "model_index.json" in root.entries():
        if named:
            raise RequestError(f"{files.label(path)}: give the pipeline's folder, not a file in it.")
        return _pipeline(root)
    if "config.json" not in root.entries():
        raise RequestError(
            f"{root.label}: there is no config.json of a text encoder here, and no model_index.json of a "
            "diffusers pipeline. Give weights without a config as --text_weights, and their pipeline as "
            "--text_model."
        )
    architecture, config = _encoder_config(root)
    pipeline = ARCHITECTURES[architecture].bare
    (component,) = pipeline.components
    found = ComponentFiles(component, config, root, _tokenizer(root), (root, named) if named else None)
    return ModelFiles(root, pipeline, [found])


def _pipeline(root: Folder) -> ModelFiles:
    index = root.read_json("model_index.json")
    class_name = str(index.get("_class_name"))
    if (pipeline := find_pipeline(class_name)) is None:
        raise RequestError(
            f"{root.label}: {class_name} is not supported as a text model. The supported pipelines are "
            f"{', '.join(row.name for row in PIPELINES)}. For an encoder by itself, name its folder."
        )
    found = []
    for component in pipeline.components:
        name = f"text_encoder{component.suffix}"
        if component.optional and index.get(name) in (None, [None, None]):
            continue
        if f"{name}/" not in root.entries():
            raise RequestError(f"{root.label}: {class_name} needs the folder {name}, which is missing.")
        folder = root / name
        architecture, config = _encoder_config(folder)
        if architecture != component.architecture:
            raise RequestError(
                f"{folder.label}: {class_name} needs a {component.architecture}, not a {architecture}."
            )
        tokenizer = f"tokenizer{component.suffix}"
        named_class = _TOKENIZER_CLASS.search(str(index.get(tokenizer)))
        found.append(
            ComponentFiles(component, config, folder, root / tokenizer, None, named_class and named_class[0])
        )
    if layers := index.get(pipeline.layers_setting or ""):
        if not isinstance(layers, list) or not all(isinstance(layer, int) for layer in layers):
            raise RequestError(f"{root.label}: {pipeline.layers_setting} should be a list of numbers.")
        pipeline = dataclasses.replace(pipeline, layers=tuple(layers))
    return ModelFiles(root, _settled(root, pipeline), found)


def _settled(root: Folder, pipeline: Pipeline) -> Pipeline:
    """PixArt-Sigma's text bundle calls itself alpha's. Sigma has SDXL's autoencoder, and alpha SD's."""
    if pipeline is not PIXART_ALPHA:
        return pipeline
    if vae := (root / "vae").read_json("config.json", optional=True):
        for preset, row in (("sd-vae-ft-ema", PIXART_ALPHA), ("sdxl-vae", PIXART_SIGMA)):
            if vae.get("scaling_factor", PRESETS["sd-vae-ft-ema"].scale) == PRESETS[preset].scale:
                return row
    reason = "PixArt-alpha takes 120 tokens and PixArt-Sigma 300, and no vae/config.json tells which this is"
    return dataclasses.replace(pipeline, needs_length=reason)


def _encoder_config(folder: Folder) -> tuple[str, dict[str, Any]]:
    """Its architecture's name, and its config.json."""
    config = folder.read_json("config.json")
    # Google's UMT5 configs name their class, and no `model_type`.
    if not config.get("model_type") and (named := _CLASS_NAME.search(str(config.get("architectures")))):
        config["model_type"] = named[1].lower()
    model_type = str(
        next(filter(None, map(config.get, ("model_type", "_class_name", "architectures"))), "unnamed")
    )
    known = {model_type: name for name, kind in ARCHITECTURES.items() for model_type in kind.model_types}
    if model_type not in known:
        raise RequestError(
            f"{folder.label}: its model type is {model_type}. The supported text encoders are "
            f"{', '.join(known)}."
        )
    return known[model_type], config | {"model_type": model_type}


def _tokenizer(encoder: Folder) -> Folder:
    """An encoder that is part of a pipeline has its tokenizer in a folder beside its own."""
    parent, name = posixpath.split(encoder.path)
    if set(_TOKENIZER_FILES).isdisjoint(encoder.entries()):
        beside = Folder(encoder.files, parent) / name.replace("text_encoder", "tokenizer")
        for folder in (encoder / "tokenizer", beside):
            if folder.entries():
                return folder
    return encoder
