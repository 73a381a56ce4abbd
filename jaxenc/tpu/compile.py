"""Compiles a job's steps for a TPU slice without one, and reports what the compiler says of it."""

import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxenc.errors import RequestError, describe
from jaxenc.format.floats import StoreDtype
from jaxenc.job.settings import Encoding
from jaxenc.models import flat
from jaxenc.models.encoders.protocol import CutSample, Encoder, ItemType, Picture
from jaxenc.models.text.settings import TextSettings
from jaxenc.options import option, required
from jaxenc.pipeline.chunks import StepKey
from jaxenc.tpu.program import collectives, estimated_cycles
from jaxenc.transforms.geometry import Geometry
from jaxenc.transforms.video import Clips
from jaxenc.wording import counted

# A type's prefix -> the generation's name in a topology, the type's count for each chip, and the axes.
_GENERATIONS = {"v4": ("v4", 2, 3), "v5litepod": ("v5e", 1, 2), "v5p": ("v5p", 2, 3), "v6e": ("v6e", 1, 2)}
_LONG_TEXT = "a long caption " * 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompileSettings:
    model: str = required("A preset, a checkpoint file or folder, a Hub id or `tiny`.")
    model_config: str | None = option(None, "The model's config file, if it isn't beside the weights.")
    pixel_range: Literal["unit", "signed"] | None = option(None, "Pixels as 0..1 or -1..1, as for encode.")
    precision: Literal["auto", "exact", "balanced", "fast"] = option("auto", "auto is balanced on a TPU.")
    resolution: str | None = option(None, "N or HxW, in pixels. By default the model's.")
    batch_size: int | None = option(None, "Images for each device in one step. The default suits the chip.")
    buckets: tuple[str, ...] = option((), "HxW,HxW,... or `auto`, as for encode.")
    no_upscale: bool = option(False, "As for encode. It adds smaller buckets to `auto`.")
    frames: int | None = option(None, "Compile for clips of this many frames, not for stills.")
    first_frame: bool = option(False, "As for encode. It needs --frames.")
    store_dtype: StoreDtype | None = option(None, "As for encode.")  # noqa: RUF009
    text: TextSettings = dataclasses.field(default_factory=TextSettings)
    accelerator_type: str | None = option(None, "The slice as gcloud names it, such as v5litepod-16.")
    topology: str | None = option(None, "Instead of --accelerator_type: a shape, such as v5e:4x4.")

    def __post_init__(self) -> None:
        if (self.accelerator_type is None) == (self.topology is None):
            raise RequestError("give either --accelerator_type, such as v5litepod-16, or --topology")
        self.encoding()
        self.named_slice()

    def encoding(self) -> Encoding:
        return Encoding(
            model=self.model,
            model_config=self.model_config,
            pixel_range=self.pixel_range,
            precision="balanced" if self.precision == "auto" else self.precision,
            batch_size=self.batch_size,
            store_dtype=self.store_dtype,
            geometry=Geometry(self.resolution, buckets=self.buckets, no_upscale=self.no_upscale),
            clips=Clips(self.frames),
            first_frame=self.first_frame,
            text=self.text,
        )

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
                sides = [2, 2, 1] if sides == [1, 2, 2] else sides
                return found[0], f"{generation}:{'x'.join(map(str, sides))}"
        if self.topology is not None:
            raise RequestError(
                f"--topology={self.topology}: give one like v4:2x2x1, v5e:4x4, v5p:2x2x2 or v6e:2x4"
            )
        known = ", ".join(f"{prefix}-N" for prefix in _GENERATIONS)
        raise RequestError(f"--accelerator_type={self.accelerator_type}: the known types are {known}")


def compile_job(settings: CompileSettings, log: Callable[[str], None] = print) -> str:
    """The report. Call it before JAX starts a backend, since it keeps the process off any real TPU."""
    accelerator_type, topology = settings.named_slice()
    devices = describe_slice(accelerator_type, topology)
    encoding, encoders = settings.encoding().load(log, text_weights=False)
    # A host has four chips, but for a v5e or v6e slice of eight, which is one host.
    is_one_host = len(devices) == 8 and topology.startswith(("v5e", "v6e"))
    for encoder in encoders:
        encoder.fit_to(devices if is_one_host else devices[:4])
    keys = [key for key in _steps(settings, encoding, encoders) if encoders[key.encoder].runs_on_device]
    if not keys:
        raise RequestError(
            f"--model={settings.model} runs nothing on a device, so there is nothing to compile"
        )
    blocks = [{"slice": f"{accelerator_type} ({topology}), {len(devices)} x {devices[0].device_kind}"}]
    log(f"Compiling {counted(len(keys), 'step')}. On few cores, a full-size model takes many minutes.")
    blocks += (_report(encoders, key, devices) for key in keys)
    return "\n\n".join("\n".join(f"{name:<15}{value}" for name, value in rows.items()) for rows in blocks)


def _steps(settings: CompileSettings, encoding: Encoding, encoders: Sequence[Encoder]) -> list[StepKey]:
    """Those for pictures of every size, for full clips and for the longest captions."""
    sizes = [alike[-1] for alike in flat.by_capacity(tuple(encoding.geometry.sizes)).values()]
    is_clip = settings.frames is not None
    frames = ([np.broadcast_to(np.uint8(0), (*size, 3))] * (settings.frames or 1) for size in sizes)
    sample = CutSample(
        [Picture("image", [each], False, is_clip) for each in frames], lambda _: _LONG_TEXT, []
    )
    items = ((n, task.items[0]) for n, encoder in enumerate(encoders) for task in encoder.prepare(sample))
    return list(dict.fromkeys(StepKey(n, ItemType(item.shape, item.dtype.name)) for n, item in items))


def _report(encoders: Sequence[Encoder], key: StepKey, devices: list[Any]) -> dict[str, str]:
    from jaxenc.models.backend import device_memory
    from jaxenc.pipeline.step import batch_size_for, memory_remedy, reserved_bytes

    encoder, chip = encoders[key.encoder], devices[0].device_kind
    batch, capacity = batch_size_for(encoders, key, devices[0]), device_memory(devices[0])
    compiled = _compile(encoder, key.item, batch, devices)
    if compiled is not None:
        item_bytes = math.prod(key.item.shape) * np.dtype(key.item.dtype).itemsize
        memory = _Memory.of(compiled.memory_analysis(), batch * item_bytes, reserved_bytes(encoders, key))
    if compiled is None or memory.total > (capacity or math.inf):
        raise RequestError(f"a {chip} has too little memory for {memory_remedy(encoder, batch)}")
    program = compiled.as_text()
    rows = {
        "encoder": encoder.summary,
        "batch size": f"{batch} a device, each {key.item.dtype} {list(key.item.shape)}",
        **memory.rows(batch, capacity),
        "estimate": _estimate(program, batch),
        "collectives": ", ".join(collectives(program)) or "none",
    }
    if not encoder.reads_pictures:  # No flag sets its batch.
        rows.pop("largest batch", None)
    return rows


def _estimate(program: str, batch: int) -> str:
    if not (cycles := estimated_cycles(program)):
        return "none that can be read from this compiler's output"
    return f"{cycles / batch / 1e6:.3f} Mcycles each (the compiler's; not a timing)"


def describe_slice(accelerator_type: str, topology: str) -> list[Any]:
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


def _compile(encoder: Encoder, item: ItemType, batch: int, devices: list[Any]) -> Any:
    """The step as a job runs it, or None if it doesn't fit in memory."""
    import jax

    from jaxenc.pipeline.step import compile_step

    try:
        return compile_step(encoder.step(item, "tpu"), item, batch, devices)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return None
        raise


class _Memory(NamedTuple):
    """Bytes on one device."""

    fixed: int
    """The program, and the weights of all the job's encoders."""
    growing: int
    """What grows with the batch."""
    temporary: int

    @classmethod
    def of(cls, analysis: Any, batch_bytes: int, reserved: int) -> "_Memory":
        fixed = (
            analysis.argument_size_in_bytes - batch_bytes + analysis.generated_code_size_in_bytes + reserved
        )
        growing = analysis.temp_size_in_bytes + analysis.output_size_in_bytes + batch_bytes
        return cls(fixed, growing, analysis.temp_size_in_bytes)

    @property
    def total(self) -> int:
        return self.fixed + self.growing

    def rows(self, batch: int, capacity: int | None) -> dict[str, str]:
        total = f"{self.total / 1e9:.2f} GB a device, {self.temporary / 1e9:.2f} of it temporary"
        if capacity is None:
            return {"memory": total}
        largest = (capacity - self.fixed) * batch // self.growing
        if largest > 8:  # The compiler pads a batch to a multiple of 8.
            largest -= largest % 8
        return {
            "memory": f"{total}; there are {capacity / 1e9:.1f}",
            "largest batch": f"about {max(batch, largest)} (in proportion; compile it to be sure)",
        }
