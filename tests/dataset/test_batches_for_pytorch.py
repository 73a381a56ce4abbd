"""A PyTorch program keeps its GPU. A stand-in plays torch; `scripts/check_exports.py` runs the real one."""

import os
import subprocess
import sys
import types

import pytest
from made_up import latent_rows, write_latents

import jaxenc

PROGRAM = """
import sys, types, jaxenc
list(jaxenc.training_batches("in", 2, epochs=1, host_index=1, host_count=2, scale="dataset"))
group = types.SimpleNamespace(is_available=lambda: 1, is_initialized=lambda: 1, get_world_size=lambda: 2)
sys.modules["torch"] = types.SimpleNamespace(distributed=group)
print(len(list(jaxenc.training_batches("in", 1, epochs=1))))
"""


def test_batches_start_no_backend_and_warn_of_unsplit_ranks(tmp_path):
    write_latents(tmp_path / "in", latent_rows(views=2))
    environment = os.environ | {"JAX_PLATFORMS": "absent"}  # Starting a backend would be an error.
    ran = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (ran.returncode, ran.stdout) == (0, "5\n"), ran.stderr
    assert "<string>:6: UserWarning: every PyTorch rank" in ran.stderr


def test_torchrun_is_noticed_before_its_process_group_exists(tmp_path, monkeypatch):
    write_latents(tmp_path / "in", latent_rows())
    group = types.SimpleNamespace(is_available=lambda: True, is_initialized=lambda: False)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(distributed=group))
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.warns(UserWarning, match="every PyTorch rank"):
        jaxenc.training_batches(tmp_path / "in", 1)
