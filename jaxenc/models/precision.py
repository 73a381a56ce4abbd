"""What `exact` and `fast` mean for a network on a platform."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxenc.models.backend import Precision
from jaxenc.models.cpu import features


def uses_bfloat16(precision: Precision, platform: str, *, is_tuned: bool) -> bool:
    """XLA's own CPU convolution gains nothing from it, and nor does a CPU without the instructions."""
    return precision == "fast" and (platform != "cpu" or (is_tuned and features.has_bfloat16()))


def with_products(network: Callable[..., Any], *, bfloat16: bool) -> Partial:
    """`network`, a pytree. Left to themselves, accelerators round float32 operands to bfloat16 or TF32."""

    def run(network: Callable[..., Any], *arguments: Any) -> Any:
        with jax.default_matmul_precision("default" if bfloat16 else "highest"):
            return network(*arguments)

    return Partial(run, network)


def narrowed(module: Any, keep: tuple[str, ...] = ()) -> Any:
    """`module` with bfloat16 kernels, but for the layers named in `keep`. Norms and biases stay float32."""

    def narrow(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        is_kept = any(name in jax.tree_util.keystr(path) for name in keep)
        return leaf.astype(jnp.bfloat16) if leaf.ndim >= 4 and not is_kept else leaf

    return jax.tree.map_with_path(narrow, module)
