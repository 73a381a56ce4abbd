"""From published files to one set of weights under taming's names. Nothing here imports JAX.

`locate` picks the files, `formats` reads any of them (`torch_file`, `safetensors_file`, `flax_file`),
`names` renames what was read, and `shapes` and `configs` say which architecture it fits.
"""

from collections.abc import Callable

import numpy as np

LazyWeights = dict[str, Callable[[], np.ndarray]]
"""Dotted names to readers of arrays in torch's layout. Lazy, since a pipeline's file is mostly not ours."""
