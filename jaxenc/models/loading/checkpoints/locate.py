"""Picks the weights and their config in a folder, a zip or a Hub repository, from the names alone."""

import fnmatch
import posixpath
from pathlib import Path

from jaxenc.errors import RequestError
from jaxenc.models.loading.files import Files, first_few

SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".msgpack", ".zip")
"""Of weights files, best first."""

_BESIDE_A_DENOISER = ("Wan2.?_VAE.pth", "Wan2.?_VAE.safetensors")
"""In their repositories, the files with the usual names and `config.json` are the denoiser's."""

# Where publishers offer one model several times: full precision before half, safetensors before pickles.
_USUAL_NAMES = (
    *_BESIDE_A_DENOISER,
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.*16.safetensors",
    "diffusion_pytorch_model.*16.bin",
    "flax_model.msgpack",
    "last.ckpt",
    "ae.safetensors",
    "model.safetensors",
    "pytorch_model.bin",
)
_PIPELINE_FOLDERS = ("vae/", "vqvae/", "movq/")
_RUN_FOLDERS = ("checkpoints/", "ckpts/")


def find_weights(files: Files, folder: str) -> str:
    """The one weights file that a folder stands for."""
    entries = [name for name in files.entries(folder) if not name.startswith((".", "__MACOSX"))]
    here = [name for name in entries if name.lower().endswith(SUFFIXES)]
    here = [name for name in here if not name.lower().endswith(".zip")] or here  # Unpacked beside its zip.
    subfolders = [name for name in entries if name.endswith("/")]
    # A pipeline may also have all its models in one huge file at the top, so its subfolder comes first.
    inner = [name for name in _PIPELINE_FOLDERS if name in subfolders]
    if not inner and not here:
        inner = [name for name in _RUN_FOLDERS if name in subfolders] or subfolders
    if len(inner) == 1:
        return find_weights(files, posixpath.join(folder, inner[0][:-1]))
    if not here:
        contents = (
            f"It holds {first_few(entries)}; name the model's own file or folder."
            if entries
            else "It is empty."
        )
        raise RequestError(f"{files.label(folder)}: no weights file ({', '.join(SUFFIXES)}). {contents}")
    for pattern in _USUAL_NAMES:
        if usual := fnmatch.filter(here, pattern):
            return posixpath.join(folder, usual[0])
    if len({Path(name).stem for name in here}) > 1:
        raise RequestError(f"{files.label(folder)}: several weights files; name one of {first_few(here)}.")
    return posixpath.join(folder, min(here, key=lambda name: SUFFIXES.index(Path(name).suffix.lower())))


def config_candidates(files: Files, weights: str) -> list[list[str]]:
    """The files that may be the config of `weights`, likeliest first. Those of a group are equally likely."""
    folder, name = posixpath.split(weights)
    entries, stem = files.entries(folder), Path(name).stem
    is_shared = bool(fnmatch.filter(entries, "diffusion_pytorch_model*"))
    if is_shared and any(fnmatch.fnmatch(name, pattern) for pattern in _BESIDE_A_DENOISER):
        entries = [entry for entry in entries if Path(entry).stem == stem]
    patterns = [
        f"{base}.{suffix}" for base in (stem, "config", "model") for suffix in ("json", "yaml", "yml")
    ]
    found = [[name] for name in patterns if name in entries]
    if sum(name.lower().endswith(SUFFIXES) for name in entries) == 1:  # Else they may be another model's.
        found.append(fnmatch.filter(entries, "[!.]*.y*ml"))
    groups = [[posixpath.join(folder, name) for name in names] for names in found]
    if f"{posixpath.basename(folder)}/" in _RUN_FOLDERS:
        # taming writes a config, named by its date, each time that a run starts or resumes.
        configs = posixpath.join(posixpath.dirname(folder), "configs")
        newest_first = sorted(fnmatch.filter(files.entries(configs), "[!.]*.y*ml"), reverse=True)
        groups += [[posixpath.join(configs, name)] for name in newest_first]
    return groups
