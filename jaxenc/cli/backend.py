"""Sets up JAX for a command. This changes the whole process, so the library's functions never do."""

import os


def start_backend(*, needs_devices: bool = True) -> None:
    if needs_devices:
        from jaxenc.models.backend import prepare_backend

        prepare_backend()
    else:  # Orbax starts a backend, which mustn't take the accelerators from a job that uses them.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
