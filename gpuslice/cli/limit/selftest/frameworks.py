"""A child of the self-test that uses a framework, and talks as worker.py does.

Another Python may run it, so it imports nothing of ours and keeps to the syntax of 3.8.
"""

from __future__ import annotations

import gc
import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_CHUNK = 64 << 20
_SIDE = 256
# Each element of the product of a matrix of twos and one of threes. No precision rounds it.
_PRODUCT = 2 * 3 * _SIDE


class Framework:
    module = ""

    def __init__(self) -> None:
        self.api: Any = import_module(self.module)
        self._held: list[Any] = []

    def version(self) -> str:
        return str(self.api.__version__)

    def fill(self, most: int) -> dict[str, Any]:
        """Takes chunks until it has `most` bytes, or gets the framework's usual out-of-memory error."""
        try:
            while len(self._held) * _CHUNK < most:
                self._held.append(self._take())
        except Exception as error:
            if not self._is_out_of_memory(error):
                raise
        return {"granted": len(self._held) * _CHUNK, "refused": len(self._held) * _CHUNK < most}

    def free(self) -> None:
        self._held.clear()
        gc.collect()

    def _take(self) -> Any:
        raise NotImplementedError

    def _is_out_of_memory(self, error: Exception) -> bool:
        return type(error).__name__ == "OutOfMemoryError"


class Torch(Framework):
    module = "torch"

    def multiply(self) -> bool:
        return bool((self._matrix(2) @ self._matrix(3) == _PRODUCT).all())

    def totals(self) -> dict[str, int]:
        cuda = self.api.cuda
        return {"mem_get_info": cuda.mem_get_info()[1], "total_memory": cuda.get_device_properties(0).total_memory}

    def free(self) -> None:
        super().free()
        self.api.cuda.empty_cache()

    def _matrix(self, value: float) -> Any:
        return self.api.full((_SIDE, _SIDE), float(value), device="cuda")

    def _take(self) -> Any:
        return self.api.empty(_CHUNK, dtype=self.api.uint8, device="cuda")


class TorchGraph(Torch):
    def multiply(self) -> bool:
        cuda, left, right = self.api.cuda, self._matrix(0), self._matrix(3)
        # cuBLAS cannot start during a capture, and PyTorch wants it started on a side stream.
        cuda.synchronize()
        with cuda.stream(cuda.Stream()):
            left @ right
        cuda.synchronize()
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            product = left @ right
        left.fill_(2)
        graph.replay()
        return bool((product == _PRODUCT).all())


class Cupy(Framework):
    module = "cupy"

    def multiply(self) -> bool:
        left, right = (self.api.full((_SIDE, _SIDE), value, "float32") for value in (2, 3))
        return bool((left @ right == _PRODUCT).all())

    def totals(self) -> dict[str, int]:
        return {"memGetInfo": self.api.cuda.runtime.memGetInfo()[1]}

    def free(self) -> None:
        super().free()
        self.api.get_default_memory_pool().free_all_blocks()

    def _take(self) -> Any:
        return self.api.empty(_CHUNK, "uint8")


class Jax(Framework):
    module = "jax"

    def multiply(self) -> bool:
        # It raises where JAX would otherwise use the processor.
        self.api.devices("gpu")
        left, right = (import_module("jax.numpy").full((_SIDE, _SIDE), value, "float32") for value in (2, 3))
        return bool((left @ right == _PRODUCT).all())

    def totals(self) -> dict[str, int]:
        """It tells no total. What it preallocates shows in NVML."""
        return {}

    def _take(self) -> Any:
        return import_module("jax.numpy").zeros(_CHUNK, "uint8").block_until_ready()

    def _is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)


def main(name: str) -> None:
    kind = {each.__name__: each for each in (Torch, TorchGraph, Cupy, Jax)}[name]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    framework = None
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        reply: dict[str, Any] = {"absent": f"{sys.executable} has no {kind.module}; name another with --python"}
        if find_spec(kind.module):
            try:
                framework = framework or kind()
                reply = {"value": getattr(framework, method)(*arguments)}
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
