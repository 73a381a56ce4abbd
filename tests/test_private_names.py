"""The few things that jaxenc needs of its libraries and that they don't promise."""

import multiprocessing

import grain
import pytest

from jaxenc.job.cluster import distributed_state
from jaxenc.pipeline.loader import WORKER_NAME


def test_jax_still_has_its_key_value_store():
    from jax._src.lib import _jax

    assert distributed_state() == (None, 0, 1)
    for name in ("key_value_set", "key_value_try_get", "key_value_dir_get", "wait_at_barrier"):
        assert hasattr(_jax.DistributedRuntimeClient, name)


@pytest.mark.slow
def test_grain_still_names_its_workers_so():
    options = grain.MultiprocessingOptions(num_workers=1)
    numbers = iter(grain.MapDataset.range(100).to_iter_dataset().mp_prefetch(options))
    next(numbers)
    names = [child.name for child in multiprocessing.active_children()]
    numbers.close()
    assert any(name.startswith(WORKER_NAME) for name in names)
