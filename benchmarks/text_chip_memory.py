"""An estimate of what each pipeline's language model takes of a TPU chip, at its published size.

    python benchmarks/text_chip_memory.py [--chips=8] [--gigabytes=16.9]

It needs no weights and no TPU compiler. The weights' bytes follow from their shapes. The step for the longest
caption is lowered for a TPU, and its temporary memory is what XLA's *CPU* compiler gives that program.
"""

import argparse
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jaxenc.models.encoders import text
from jaxenc.models.encoders.protocol import ItemType
from jaxenc.models.text.layers import as_bits
from jaxenc.models.text.settings import TextSettings
from jaxenc.pipeline.step import compile_step, mesh_for, sharded_step

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "models"))
from language_models import PUBLISHED, write_published


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chips", type=int, default=8, help="On one host.")
    parser.add_argument("--gigabytes", type=float, default=16.9, help="Of one chip. The default is a v5e's.")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", flags.chips)
    chip = types.SimpleNamespace(platform="tpu", device_kind="chip")
    print(f"{'GB':<16}{'weights':>9}{'a chip':>9}{'step':>9}{'total':>9}  captions x tokens")
    for name in PUBLISHED:
        with tempfile.TemporaryDirectory() as scratch:
            settings = TextSettings(text_model=str(write_published(name, scratch)))
            encoder = text.load_text_encoder(settings, precision="balanced", store_dtype=None, weights=False)
        whole = encoder.weight_bytes
        item = ItemType(encoder.prepare.task("the long road, " * 500, []).items[0].shape, "int32")
        with mock.patch.object(text, "device_memory", lambda _: int(flags.gigabytes * 1e9)):
            encoder.fit_to(jax.devices())
            batch = encoder.batch_size(item, chip, 0)
        step, items = encoder.step(item, "tpu"), np.zeros((batch * flags.chips, *item.shape), np.int32)
        program = jax.jit(sharded_step(step, mesh_for(step, jax.devices())))
        jax.export.export(program, platforms=["tpu"])(step.params, items)
        step = step._replace(params=as_bits(step.params))  # Or the CPU's compiler would widen every layer.
        memory = compile_step(step, item, batch, jax.devices()).memory_analysis()
        working = memory.temp_size_in_bytes + memory.output_size_in_bytes
        sizes = (whole, encoder.weight_bytes, working, encoder.weight_bytes + working)
        print(f"{name:<16}{''.join(f'{size / 1e9:9.1f}' for size in sizes)}  {batch} x {item.shape[0]}")


if __name__ == "__main__":
    main()
