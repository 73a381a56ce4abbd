"""Pre-encode image and video datasets into VQGAN tokens or VAE latents.

The names in `__all__` are the public interface; every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxenc.version import __version__

if TYPE_CHECKING:
    from jaxenc.cli.python import encode
    from jaxenc.dataset.batches import training_batches
    from jaxenc.dataset.reader import open_dataset
    from jaxenc.models.tokenizer import load_tokenizer

__all__ = ["__version__", "encode", "load_tokenizer", "open_dataset", "training_batches"]

# Imported on first use: loader workers and `status` must not pay for JAX.
_HOMES = {
    "encode": "jaxenc.cli.python",
    "load_tokenizer": "jaxenc.models.tokenizer",
    "open_dataset": "jaxenc.dataset.reader",
    "training_batches": "jaxenc.dataset.batches",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxenc' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
