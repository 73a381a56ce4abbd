"""`jaxenc tpu compile`, with the CPU's devices standing for a slice. Only the last test loads libtpu."""

import importlib.util
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import pytest

from jaxenc.errors import RequestError
from jaxenc.pipeline.step import memory_remedy
from jaxenc.tpu import compile as compiling
from jaxenc.tpu import program
from jaxenc.tpu.compile import CompileSettings

PROGRAM = """HloModule step

%body.1 (p: (s32[])) -> (s32[]) {
  ROOT %fusion.2 = f32[8] fusion(%p), backend_config={"window_config":{"estimated_cycles":"100"}}
}

%condition.1 (p: (s32[])) -> pred[] {
  %limit = s32[]{:T(128)} constant(7)
  ROOT %less = pred[] compare(%i, %limit), direction=LT
}

ENTRY %main.3 (x: u8[8]) -> s32[8] {
  %fusion = f32[8] fusion(%x), backend_config={"window_config":{"estimated_cycles":"5000"}}
  %while.4 = (s32[]) while(%tuple), condition=%condition.1, body=%body.1
  ROOT %sum = f32[8] all-reduce-start(%fusion), metadata={op_name="all-gather"}
}
"""


@pytest.mark.parametrize(
    ("accelerator_type", "topology"),
    [
        ("v5litepod-1", "v5e:1x1"),
        ("v5litepod-8", "v5e:2x4"),
        ("v5litepod-16", "v5e:4x4"),
        ("v6e-256", "v6e:16x16"),
        ("v4-8", "v4:2x2x1"),
        ("v4-32", "v4:2x2x4"),
        ("v5p-128", "v5p:4x4x4"),
    ],
)
def test_a_type_and_its_topology_name_each_other(accelerator_type, topology):
    for given in ({"accelerator_type": accelerator_type}, {"topology": topology}):
        assert CompileSettings(model="tiny", **given).named_slice() == (accelerator_type, topology)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "give either"),
        ({"accelerator_type": "v4-8", "topology": "v4:2x2x1"}, "give either"),
        ({"accelerator_type": "v3-8"}, "the known types are v4-N"),
        ({"accelerator_type": "v5p-384"}, "--topology instead"),
        ({"topology": "v5e:4x4x4"}, "give one like"),
        ({"topology": "v5e:4x4", "batch_size": 0}, "at least 1"),
    ],
)
def test_a_wrong_slice_is_refused(flags, cause):
    with pytest.raises(RequestError, match=cause):
        CompileSettings(model="tiny", **flags)


def test_without_libtpu_it_names_the_extra(cli, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda *a: None if a[0] == "libtpu" else find(*a))
    assert "jaxenc[tpu]" in cli("tpu", "compile", "--model=tiny", "--topology=v5e:4x4", exit=2).err


def test_a_loop_is_counted_every_time_and_collectives_are_found():
    assert program.estimated_cycles(PROGRAM) == 5700
    assert program.collectives(PROGRAM) == ["all-reduce"]


def test_the_real_compilers_nested_loops_are_counted():
    """Lines of what libtpu 0.0.42 made of Wan: a frame and 20 chunks, each with 10 blocks of queries."""
    excerpt = (Path(__file__).parent / "data" / "wan_v5e_excerpt.txt").read_text()
    assert program.estimated_cycles(excerpt) == 7398 + 10 * 75777 + 20 * (57393 + 10 * 75777)
    assert program.collectives(excerpt) == []


def test_an_operation_that_the_compiler_has_not_costed_is_left_out():
    assert program.estimated_cycles(PROGRAM.replace('"5000"', f'"{2**63 - 1}"')) == 700


def test_a_text_step_that_is_too_large_is_not_told_to_change_the_batch_size():
    text = types.SimpleNamespace(name="t5", reads_pictures=False)
    assert "--text_length" in memory_remedy(text, 8) and "--batch_size" not in memory_remedy(text, 8)


@pytest.fixture
def compile_tiny(cli, monkeypatch):
    monkeypatch.setattr(compiling, "describe_slice", lambda *_: jax.devices()[:2])
    return lambda *flags, model="tiny", exit=0: cli(
        "tpu", "compile", f"--model={model}", "--topology=v5e:1x2", *flags, exit=exit
    )


def test_the_report_reads_the_compilers_memory_and_cycles(compile_tiny, monkeypatch):
    """The largest batch is what memory leaves after the weights. A loop of unknown length has no estimate."""
    memory = types.SimpleNamespace(
        argument_size_in_bytes=10**9 + 32 * 192,
        generated_code_size_in_bytes=0,
        temp_size_in_bytes=32 * (10**8 - 192),
        output_size_in_bytes=0,
    )
    unknown = PROGRAM.replace("constant(7)", "get-tuple-element(%p), index=1")
    compiled = types.SimpleNamespace(memory_analysis=lambda: memory, as_text=lambda: unknown)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: compiled)
    monkeypatch.setattr("jaxenc.models.backend.device_memory", lambda _: 16 * 10**9)
    report = compile_tiny("--resolution=8", "--batch_size=32").out
    assert re.search(r"memory +4\.20 GB.*\nlargest batch +about 144 .*\nestimate +none ", report)


def test_the_step_compiles_for_a_mesh_without_collectives(compile_tiny):
    report = compile_tiny("--resolution=32x48", "--batch_size=3").out
    assert "tiny at 32x48" in report and "balanced precision" in report and "3 a device" in report
    assert report.split()[-2:] == ["collectives", "none"]


@pytest.mark.slow
def test_buckets_compile_the_jobs_own_few_steps(compile_tiny):
    def items(*flags):
        return re.findall(r"each uint8 \[1, (\d+), 3\]", compile_tiny(*flags).out)

    assert items("--buckets=16x32,32x16,8x56") == ["514"]
    assert items("--buckets=auto", "--resolution=96", "--no_upscale") == ["4610", "9218"]


def test_what_cannot_be_compiled_is_explained(compile_tiny, monkeypatch):
    assert "multiples of 8" in compile_tiny("--resolution=30", exit=2).err
    assert "nothing to compile" in compile_tiny(model="pixels", exit=2).err
    too_large = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
    monkeypatch.setattr(jax.stages.Lowered, "compile", mock.Mock(side_effect=too_large))
    assert "try --batch_size=3" in compile_tiny("--batch_size=6", exit=2).err


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the tpu extra")
def test_the_real_compiler_gives_an_estimate_and_the_chips_memory():
    """In a process of its own, which the command keeps off any TPU and any metadata server."""
    flags = ["--model=tiny", "--resolution=8", "--batch_size=8", "--accelerator_type=v5litepod-4"]
    command = [sys.executable, "-m", "jaxenc", "tpu", "compile", *flags]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "4 x TPU v5 lite" in report and report.split()[-2:] == ["collectives", "none"]
    assert 0 < float(re.search(r"estimate +([\d.]+) Mcycles", report)[1]) < 1
    assert 15 < float(re.search(r"there are ([\d.]+)", report)[1]) < 18
