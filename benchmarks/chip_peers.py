"""The PyTorch side of chip_check.py: the same models in diffusers and transformers, eager, on one GPU.

Their weights are their own random ones, since only the time counts. It takes a JSON request as its argument.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers
from chip_cases import FULL_SIZE, SMALL, Case

DTYPES = {"exact": torch.float32, "fast": torch.bfloat16}


def encoder(case: Case, dtype: torch.dtype, device: str) -> Callable[[], Any]:
    """Encodes a batch that is on the host, and brings the result back."""
    shape = (case.peer_batch, *case.item)
    with torch.device(device):
        if hasattr(diffusers, case.peer_class):
            model = getattr(diffusers, case.peer_class)(**case.peer_config).eval().to(dtype)
        else:
            config = transformers.AutoConfig.for_model(**case.peer_config)
            model = getattr(transformers, case.peer_class)(config).eval().to(dtype)
    if len(case.item) == 1:
        ids = torch.randint(4, 256, shape)
        return lambda: model(ids.to(device)).last_hidden_state.float().cpu()
    model = model.to(memory_format=torch.channels_last) if len(case.item) == 3 else model
    pixels = torch.randint(0, 256, shape, dtype=torch.uint8)

    def encode() -> Any:
        encoded = model.encode((pixels.to(device).movedim(-1, 1) / 127.5 - 1).to(dtype))
        if case.peer_class == "VQModel":
            return model.quantize(encoded.latents)[2][2].cpu()
        return encoded.latent_dist.parameters.float().cpu()

    return encode


@torch.no_grad()
def rate(case: Case, dtype: torch.dtype, device: str, seconds: float) -> str:
    try:
        encode = encoder(case, dtype, device)
        encode()
        start, batches = time.perf_counter(), 0
        while not batches or time.perf_counter() - start < seconds:
            encode()
            batches += 1
    except torch.OutOfMemoryError:
        return "out of memory"
    return f"{batches * case.peer_batch / (time.perf_counter() - start):,.1f}"


def main(models: list[str], small: bool, seconds: float) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not small:
        sys.exit("it sees no GPU")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32 on both sides.
    cases = SMALL if small else FULL_SIZE
    rates = {
        name: {precision: rate(cases[name], dtype, device, seconds) for precision, dtype in DTYPES.items()}
        for name in models
    }
    print(json.dumps(rates))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
