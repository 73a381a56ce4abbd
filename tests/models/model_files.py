"""Writes the stored cases as their publishers would, without torch."""

import collections
import dataclasses
import io
import json
import pickle
import re
import sys
import types
import zipfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import safetensors.numpy
import yaml
from flax import nnx, serialization, traverse_util
from seeded_weights import seeded_weights

from jaxenc.models.loading.checkpoints.checkpoint import Checkpoint
from jaxenc.models.loading.checkpoints.configs import ModelConfig
from jaxenc.models.loading.checkpoints.names import Naming
from jaxenc.models.loading.weights import build_autoencoder, export_weights, outline

DATA = Path(__file__).parent / "data"


@dataclasses.dataclass
class Case:
    config: dict
    weights: dict[str, np.ndarray]
    answers: dict[str, np.ndarray]


def load_case(name: str) -> Case:
    with np.load(DATA / f"{name}.npz") as stored:
        answers = dict(stored)
    case = json.loads(str(answers.pop("case")))
    return Case(case["config"], seeded_weights(case["shapes"], case["offsets"]), answers)


def seeded_model(architecture, offsets=None):
    """An `Autoencoder` of any shape, without the cost of compiling its initialisers."""
    graph, state = outline(architecture)
    empty = export_weights(nnx.merge(graph, jax.tree.map(lambda leaf: np.zeros(leaf.shape, bool), state)))
    weights = seeded_weights({name: weight.shape for name, weight in empty.items()}, offsets or {})
    checkpoint = Checkpoint("seeded", weights, Naming("ours"), architecture, ModelConfig())
    return jax.device_put(build_autoencoder(checkpoint))


def relative_error(got, want) -> float:
    return np.linalg.norm(np.asarray(got, float) - want) / np.linalg.norm(want)


def write(path: Path, content) -> Path:
    """In the format that the suffix stands for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    encoders = {
        ".json": lambda config: json.dumps(config).encode(),
        ".yaml": lambda config: yaml.safe_dump(config).encode(),
        ".safetensors": safetensors.numpy.save,
        ".msgpack": serialization.msgpack_serialize,
    }
    path.write_bytes(
        content if isinstance(content, bytes) else encoders.get(path.suffix, torch_bytes)(content)
    )
    return path


def publish(case: Case, folder: Path) -> Path:
    if "_class_name" in case.config:
        write(folder / "config.json", case.config)
        write(folder / "diffusion_pytorch_model.safetensors", case.weights)
    elif case.config["model"].get("class_path") == "MaskGIT":
        write(folder / "maskgit-vqgan.bin", case.weights)
    elif "class_path" in case.config["model"]:
        write(folder / "config.yaml", with_arguments(case.config, use_ema=True))
        write(folder / "model.ckpt", {"state_dict": with_moving_average(case.weights)})
    elif case.config["model"]["target"] == "llamagen":
        write(folder / "vq.pt", {"model": llamagen_names(case.weights)})
    else:
        write(folder / "config.yaml", case.config)
        write(folder / "model.ckpt", {"state_dict": case.weights | {"loss.logvar": np.zeros((), "f4")}})
    return folder


def with_arguments(config: dict, **arguments) -> dict:
    return {"model": config["model"] | {"init_args": config["model"]["init_args"] | arguments}}


def with_moving_average(weights: dict) -> dict:
    """`weights` as the average, beside other ones."""
    averages = {f"model_ema.{name.replace('.', '')}": weight for name, weight in weights.items()}
    return (
        {name: -weight for name, weight in weights.items()}
        | averages
        | {"model_ema.decay": np.ones((), "f4")}
    )


def prefixed(prefix: str, weights: dict) -> dict:
    return {prefix + name: weight for name, weight in weights.items()}


def llamagen_names(weights: dict) -> dict:
    """For a model of two levels."""

    def rename(name: str) -> str:
        name = re.sub(r"\.up\.(\d)", lambda level: f".conv_blocks.{1 - int(level[1])}", name)
        name = name.replace(".down.", ".conv_blocks.").replace(".block.", ".res.")
        return name.replace("block_1", "0").replace("attn_1", "1").replace("block_2", "2")

    return {rename(name): w for name, w in weights.items()} | {"quantize.codebook_used": np.zeros(9, "f4")}


def flax_tree(weights: dict, *, old_norms: bool = False) -> dict:
    flat = {}
    for name, weight in weights.items():
        *scope, leaf = re.sub(r"\.(\d+)", r"_\1", name).split(".")
        if "norm" in scope[-1]:
            leaf, weight = leaf.replace("weight", "scale"), weight[None, None, None] if old_norms else weight
        elif scope[-1] == "embedding":
            leaf = "embedding"
        elif leaf == "weight":
            leaf, weight = "kernel", weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
        flat[*scope, leaf] = weight
    return traverse_util.unflatten_dict(flat)


def zip_bytes(members: dict[str, bytes], compression: int = zipfile.ZIP_STORED) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def torch_bytes(tree) -> bytes:
    """`torch.save`, for arrays. The files in `data/` that torch wrote keep the reader honest."""
    rebuild = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    names = {"float32": "FloatStorage", "float16": "HalfStorage", "int8": "CharStorage"}
    kinds = {dtype: type(name, (), {"__module__": "torch"}) for dtype, name in names.items()}
    torch = types.SimpleNamespace(
        _rebuild_tensor_v2=rebuild, **{kind.__name__: kind for kind in kinds.values()}
    )
    members = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            strides = tuple(stride // value.itemsize for stride in value.copy().strides)
            return rebuild, (value.flat, 0, value.shape, strides, False, collections.OrderedDict())

        def persistent_id(self, value):
            if not isinstance(value, np.flatiter):
                return None
            key = str(len(members))
            members[f"archive/data/{key}"] = value.base.tobytes()
            return "storage", kinds[value.base.dtype.name], key, "cuda:0", len(value)

    buffer = io.BytesIO()
    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": torch}):
        Pickler(buffer, 2).dump(tree)
    return zip_bytes({"archive/data.pkl": buffer.getvalue(), **members})
