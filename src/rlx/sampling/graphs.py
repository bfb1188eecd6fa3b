"""CUDA graphs. A decoding step has a thousand small kernels, which run faster than Python issues them."""

import functools
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

# Recording costs about this many plain calls, so a rare shape is not recorded.
_PLAIN_CALLS = 2


class Graphs:
    """One graph for each shape of input. They share memory, so an output is valid until the next call."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._calls: Counter[torch.Size] = Counter()
        self._recorded: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def run(self, function: Callable[[Tensor], Tensor], argument: Tensor) -> Tensor:
        """`function` must launch the same kernels for every `argument` of one shape."""
        shape = argument.shape
        self._calls[shape] += 1
        if self._calls[shape] <= _PLAIN_CALLS:
            return function(argument.to(self._device))
        with torch.cuda.device(self._device):
            if shape not in self._recorded:
                graph, held = torch.cuda.CUDAGraph(), argument.to(self._device)
                # NCCL's threads may touch the device meanwhile.
                with torch.cuda.graph(graph, self._pool, _stream(self._device), "thread_local"):
                    self._recorded[shape] = graph, held, function(held)
            graph, held, output = self._recorded[shape]
            held.copy_(argument)
            graph.replay()
        return output


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
