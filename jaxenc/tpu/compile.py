"""Compiles the encode step for a TPU slice without one, and reports what the compiler says of it."""

import dataclasses
import importlib.util
import math
import os
import re
from typing import Any, Literal

from jaxenc.errors import RequestError, describe
from jaxenc.models.tokenizer import Tokenizer, load_tokenizer
from jaxenc.options import option, required
from jaxenc.transforms.geometry import parse_resolution

# A type's prefix -> the generation's name in a topology, the type's count for each chip, and the axes.
_GENERATIONS = {"v4": ("v4", 2, 3), "v5litepod": ("v5e", 1, 2), "v5p": ("v5p", 2, 3), "v6e": ("v6e", 1, 2)}
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileSettings:
    model: str = required("A preset, a checkpoint file or folder, a Hub id or `tiny`.")
    model_config: str | None = option(None, "The model's config file, if it isn't beside the weights.")
    pixel_range: Literal["unit", "signed"] | None = option(None, "Pixels as 0..1 or -1..1, as for encode.")
    precision: Literal["auto", "exact", "fast"] = option("auto", "auto is fast on a TPU.")
    resolution: str | None = option(None, "N or HxW, in pixels. By default the model's.")
    batch_size: int | None = option(None, "Images for each device in one step. The default suits the chip.")
    accelerator_type: str | None = option(None, "The slice as gcloud names it, such as v5litepod-16.")
    topology: str | None = option(None, "Instead of --accelerator_type: a shape, such as v5e:4x4.")

    def __post_init__(self) -> None:
        if (self.accelerator_type is None) == (self.topology is None):
            raise RequestError("give either --accelerator_type, such as v5litepod-16, or --topology")
        if self.batch_size is not None and self.batch_size < 1:
            raise RequestError(f"--batch_size={self.batch_size}: it must be at least 1")
        if self.resolution is not None:
            parse_resolution(self.resolution)
        self.named_slice()

    def named_slice(self) -> tuple[str, str]:
        """The accelerator type and the topology, whichever was given."""
        for prefix, (generation, count, axes) in _GENERATIONS.items():
            if found := re.fullmatch(
                rf"{generation}:([1-9]\d*(?:x[1-9]\d*){{{axes - 1}}})", self.topology or ""
            ):
                return f"{prefix}-{count * math.prod(map(int, found[1].split('x')))}", found[0]
            if found := re.fullmatch(rf"{prefix}-([1-9]\d*)", self.accelerator_type or ""):
                chips = int(found[1]) / count
                if chips < 1 or math.log2(chips) % 1:
                    raise RequestError(f"--accelerator_type={found[0]}: give this slice's --topology instead")
                # As near a square or a cube as powers of two come, the longer sides last.
                sides = [1 << (int(math.log2(chips)) + axis) // axes for axis in range(axes)]
                return found[
                    0
                ], f"{generation}:{'x'.join(map(str, [2, 2, 1] if sides == [1, 2, 2] else sides))}"
        if self.topology is not None:
            raise RequestError(
                f"--topology={self.topology}: give one like v4:2x2x1, v5e:4x4, v5p:2x2x2 or v6e:2x4"
            )
        known = ", ".join(f"{prefix}-N" for prefix in _GENERATIONS)
        raise RequestError(f"--accelerator_type={self.accelerator_type}: the known types are {known}")


def compile_job(settings: CompileSettings) -> str:
    """The report. Call it before JAX starts a backend, since it keeps the process off any real TPU."""
    accelerator_type, topology = settings.named_slice()
    devices = _describe_slice(accelerator_type, topology)

    from jaxenc.models import backend

    precision = "exact" if settings.precision == "exact" else "fast"
    tokenizer = load_tokenizer(settings.model, settings.pixel_range, precision, config=settings.model_config)
    if tokenizer.autoencoder is None:
        raise RequestError(
            f"--model={settings.model} runs nothing on a device, so there is nothing to compile"
        )
    height, width = parse_resolution(settings.resolution or str(tokenizer.resolution))
    if height % tokenizer.stride or width % tokenizer.stride:
        raise RequestError(
            f"--resolution={height}x{width}: {tokenizer.name} needs multiples of {tokenizer.stride}"
        )
    default = backend.default_batch_size(
        tokenizer.autoencoder.architecture, height, width, precision, devices[0]
    )
    batch = settings.batch_size or default

    compiled = _compile(tokenizer, devices, batch, height, width)
    if compiled is None:
        smaller = f"--batch_size={min(default, batch // 2)}" if batch > 1 else "a lower --resolution"
        raise RequestError(
            f"a batch of {batch} doesn't fit in a {devices[0].device_kind}'s memory; try {smaller}"
        )
    program, memory = compiled.as_text(), compiled.memory_analysis()
    megacycles = estimated_cycles(program) / batch / 1e6
    rows = {
        "slice": f"{accelerator_type} ({topology}), {len(devices)} x {devices[0].device_kind}",
        "model": f"{tokenizer.name} at {height}x{width}, {precision}",
        "batch size": f"{batch} a device (the default is {default})",
        **_memory_rows(memory, batch, height * width * 3, backend.device_memory(devices[0])),
        "estimate": f"{megacycles:.3f} Mcycles an image (the compiler's; not a timing)",
        "collectives": ", ".join(collectives(program)) or "none",
    }
    return "\n".join(f"{name:<15}{value}" for name, value in rows.items())


def _describe_slice(accelerator_type: str, topology: str) -> list[Any]:
    if importlib.util.find_spec("libtpu") is None:
        raise RequestError(
            "compiling for a TPU needs libtpu, but no TPU: pip install 'jaxenc[tpu]' (Linux only)"
        )
    # libtpu asks the cloud's metadata server for whatever these don't tell it.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE=accelerator_type, TPU_WORKER_HOSTNAMES="localhost"
    )

    import jax
    from jax.experimental import topologies

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Only a real TPU could load the result.
    layout: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if topology.endswith(":1x1") else {}
    if topology.startswith("v4:"):
        layout["chip_config_name"] = "megacore"  # A chip's two cores are one device, as on a TPU VM.
    try:
        return topologies.get_topology_desc(platform="tpu", topology_name=topology, **layout).devices
    except (RuntimeError, ValueError) as error:
        raise RequestError(f"libtpu can't describe {topology}: {describe(error)}") from None


def _compile(tokenizer: Tokenizer, devices: list[Any], batch: int, height: int, width: int) -> Any:
    """The step as a job runs it, or None if it doesn't fit in memory."""
    import jax
    from jax.sharding import Mesh, NamedSharding
    from jax.sharding import PartitionSpec as P

    from jaxenc.models import backend, steps

    assert tokenizer.autoencoder is not None
    mesh = Mesh(devices, ["data"])
    encode, params = steps.encode_step(
        tokenizer.autoencoder, tokenizer.pixel_range, tokenizer.precision, "tpu"
    )
    everywhere, by_image = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), params)
    images = jax.ShapeDtypeStruct((batch * len(devices), height, width, 3), "uint8", sharding=by_image)
    step = jax.shard_map(encode, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=False)
    try:
        return (
            jax.jit(step, compiler_options=backend.compiler_options(devices[0]))
            .lower(shapes, images)
            .compile()
        )
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return None
        raise


def _memory_rows(memory: Any, batch: int, image_bytes: int, capacity: int | None) -> dict[str, str]:
    fixed = memory.argument_size_in_bytes - batch * image_bytes + memory.generated_code_size_in_bytes
    growing = memory.temp_size_in_bytes + memory.output_size_in_bytes + batch * image_bytes
    total = (
        f"{(fixed + growing) / 1e9:.2f} GB a device, {memory.temp_size_in_bytes / 1e9:.2f} of it temporary"
    )
    if capacity is None:
        return {"memory": total}
    largest = (capacity - fixed) * batch // growing
    largest -= largest % 8 if largest > 8 else 0  # The compiler pads a batch to a multiple of 8.
    return {
        "memory": f"{total}; there are {capacity / 1e9:.1f}",
        "largest batch": f"about {max(batch, largest)} (in proportion to this one; compile it to be sure)",
    }


def estimated_cycles(program: str) -> int:
    """The sum of the estimates in a compiled module's text, with each loop's body counted every time."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))

    def cycles(name: str) -> int:
        total = sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', bodies[name])))
        for condition, body in re.findall(r" while\(.*condition=%([\w.-]+), body=%([\w.-]+)", bodies[name]):
            # Every loop here is a scan, which counts from 0 up to its condition's one constant.
            (trips,) = re.findall(r"s32\[\]\S* constant\((\d+)\)", bodies[condition])
            total += int(trips) * cycles(body)
        return total

    return cycles(re.findall(r"^ENTRY %(\S+)", program, re.MULTILINE)[0])


def collectives(program: str) -> list[str]:
    return [name for name in _COLLECTIVES if re.search(rf" {name}(-start)?\(", program)]
