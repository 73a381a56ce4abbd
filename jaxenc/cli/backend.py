"""Sets up JAX for a command. This changes the whole process, so the library's functions never do."""

import gc
import importlib
import os
import sys
from types import ModuleType


def start_backend(*, needs_devices: bool = True) -> None:
    if needs_devices:
        import_quickly("jaxenc.models.backend").prepare_backend()
        import_quickly("flax.nnx")  # Every model needs it.
    else:  # Orbax starts a backend, which mustn't take the accelerators from a job that uses them.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


def import_quickly(name: str) -> ModuleType:
    """A large import makes hardly any garbage, and looking for that would take a tenth of its time."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
