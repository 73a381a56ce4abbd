"""The PyTorch side of model_speed.py, which runs it under `--peer_python`.

    pip install torch diffusers einops pyyaml webdataset onnx onnxscript onnxruntime
    pip install --no-deps taming-transformers-rom1504 openvino

It reads one JSON request a line, `[method, *arguments]`, and answers each with one line.
"""

import contextlib
import copy
import json
import os
import queue
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# ONNX Runtime reports its use to its makers, unless that is stopped before anything imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import diffusers
import numpy as np
import torch
import webdataset

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
from originals import FULL_SIZE, OtherTokenizer, build

GPU_BATCH = 32

Run = Callable[[np.ndarray], np.ndarray]


class Encode(torch.nn.Module):
    """uint8 `[n, H, W, 3]` -> codes or moments. The search stays float32, as jaxenc's does."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.encoder = torch.nn.Sequential(model.encoder, model.quant_conv).to(dtype)
        self.quantize = getattr(model, "quantize", None)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        latents = self.encoder((images.permute(0, 3, 1, 2) / 127.5 - 1).to(self.dtype)).float()
        if self.quantize is None:
            return latents.movedim(1, -1)
        return self.quantize(latents)[2][2].reshape(len(latents), *latents.shape[2:])


class Decode(torch.nn.Module):
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.embedding = model.quantize.embedding.to(dtype)
        self.decoder = torch.nn.Sequential(model.post_quant_conv, model.decoder).to(dtype)

    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        pixels = self.decoder(self.embedding(codes).permute(0, 3, 1, 2)).float()
        return ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


class Peers:
    def __init__(self, work: str, cores: str, device: str) -> None:
        self.work, self.cores, self.device = Path(work), int(cores), device
        self.batch = 1 if device == "cpu" else GPU_BATCH  # On a CPU, larger batches fall out of cache.
        self.settings: dict[str, tuple[Run, int]] = {}
        """A name -> its function, and how many threads call it at once."""
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # float32 means float32 on both sides.

    def pack(self, tar: str, photos: list[str]) -> None:
        with webdataset.TarWriter(tar) as writer:
            for number, photo in enumerate(map(Path, photos)):
                writer.write({"__key__": f"{number:06d}", "jpg": photo.read_bytes(), "txt": photo.stem})

    def load(
        self, name: str, folder: str, decode: bool, dtype: str, engines: list[str], inputs: str
    ) -> list[str]:
        """Builds each setting and warms it up. Returns their names, each of which starts with its engine."""
        self.inputs, is_diffusers = np.load(inputs), Path(folder, "config.json").exists()
        model = (
            diffusers.AutoencoderKL.from_pretrained(folder) if is_diffusers else build(FULL_SIZE[name], {})
        )
        wrap = Decode if decode else Encode
        module = model if isinstance(model, OtherTokenizer) else wrap(model, getattr(torch, dtype)).eval()
        export = self.work / f"{name}-{'decode' if decode else 'encode'}-{self.batch}.onnx"
        channels_last = copy.deepcopy(module).to(self.device, memory_format=torch.channels_last)
        runs: dict[str, Callable[[int], Run]] = {
            "eager": lambda threads: self._torch(channels_last, threads),
            "compile": lambda threads: self._torch(
                torch.compile(
                    channels_last, options={"freezing": True, "freezing_discard_parameters": False}
                ),
                threads,
            ),
            "onnx": lambda threads: self._onnx(self._exported(module, export), threads),
            "openvino": lambda threads: self._openvino(self._exported(module, export), threads),
        }
        torch.compiler.reset()
        self.settings = {}
        for engine in engines:
            if engine == "onnx" and (dtype != "float32" or not self._onnx_provider()):
                continue
            if engine == "openvino" and (dtype != "float32" or self.device != "cpu"):
                continue
            if self.device != "cpu" or self.cores == 1:
                self.settings[engine] = runs[engine](1), 1
                continue
            self.settings[f"{engine}, an image a core"] = runs[engine](1), self.cores
            if engine != "compile":  # It would compile all over again, for the slower of the two layouts.
                self.settings[f"{engine}, all cores an image"] = runs[engine](self.cores), 1
        for setting, (run, callers) in self.settings.items():
            if setting.startswith("compile"):  # Two threads mustn't compile it at once.
                run(self._batches(self.batch)[0])
            self._map(setting, self._batches(callers * self.batch))
        return list(self.settings)

    def rate(self, setting: str, count: int, outputs: str) -> float:
        """Images a second. Their results are saved as `outputs`."""
        batches = self._batches(count)
        start = time.perf_counter()
        results = self._map(setting, batches)
        seconds = time.perf_counter() - start
        np.save(outputs, np.concatenate(results)[:count])
        return sum(map(len, batches)) / seconds

    def _batches(self, count: int) -> list[np.ndarray]:
        indices = np.arange(-(-count // self.batch) * self.batch) % len(self.inputs)
        return [self.inputs[batch] for batch in indices.reshape(-1, self.batch)]

    def _map(self, setting: str, batches: list[np.ndarray]) -> list[np.ndarray]:
        run, callers = self.settings[setting]
        if callers == 1:
            return list(map(run, batches))
        with ThreadPoolExecutor(callers) as pool:
            return list(pool.map(run, batches))

    def _torch(self, module: Callable[[torch.Tensor], torch.Tensor], threads: int) -> Run:
        @torch.no_grad()
        def run(batch: np.ndarray) -> np.ndarray:
            torch.set_num_threads(threads)
            return module(torch.from_numpy(batch).to(self.device)).cpu().numpy()

        return run

    def _onnx_provider(self) -> str | None:
        import onnxruntime

        wanted = "CPUExecutionProvider" if self.device == "cpu" else "CUDAExecutionProvider"
        return wanted if wanted in onnxruntime.get_available_providers() else None

    def _exported(self, module: torch.nn.Module, path: Path) -> Path:
        if not path.exists():
            example = torch.from_numpy(self._batches(self.batch)[0])
            torch.onnx.export(module, (example,), path, input_names=["x"], verbose=False)
        return path

    def _openvino(self, path: Path, threads: int) -> Run:
        sys.modules["openvino_telemetry"] = None  # It would report its use to its makers.
        import openvino

        streams, core, idle = self.cores // threads, openvino.Core(), queue.SimpleQueue()
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # It would take bfloat16 where the CPU has that.
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": self.cores,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # The other engines share this process.
        }
        compiled = core.compile_model(core.read_model(path), "CPU", settings)
        for _ in range(streams):
            idle.put(compiled.create_infer_request())

        def run(batch: np.ndarray) -> np.ndarray:
            request = idle.get()
            request.start_async([batch])
            request.wait()
            result = request.get_output_tensor().data.copy()
            idle.put(request)
            return result

        return run

    def _onnx(self, path: Path, threads: int) -> Run:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        provider = (self._onnx_provider(), {} if self.device == "cpu" else {"use_tf32": 0})
        session = onnxruntime.InferenceSession(path, options, providers=[provider])
        return lambda batch: session.run(None, {"x": batch})[0]


if __name__ == "__main__":
    peers = Peers(*sys.argv[1:])
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(peers.work.absolute() / "inductor")
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):  # taming prints as it builds.
            answer = getattr(peers, method)(*arguments)
        print(json.dumps(answer), flush=True)
