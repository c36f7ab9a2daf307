"""CUDA graph semantics on the CPU, so that machines with no GPU test what capture would freeze.

Capture records the operators and undoes their effects. Replay runs them again on the very same
tensors, with no Python in between. An operator that would wait for the GPU is an error.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
WAITS_FOR_THE_GPU = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        masked = operator is aten.index.Tensor and any(i.dtype == torch.bool for i in args[1])
        assert operator.overloadpacket not in WAITS_FOR_THE_GPU and not masked, operator
        for value, argument in zip(args, operator._schema.arguments, strict=False):
            if argument.is_write:
                self.overwritten += [(x, x.clone()) for x in tree_leaves(value)]
        outputs = operator(*args, **kwargs)
        if operator.namespace == "aten" and not operator.is_view:
            self.operations.append((operator, args, kwargs, tree_leaves(outputs)))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.operations:
            for fixed, fresh in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                if fixed is not fresh:
                    fixed.data.copy_(fresh)


@contextlib.contextmanager
def capture(graph, stream):
    with torch.random.fork_rng([]), graph:
        yield
    for tensor, original in reversed(graph.overwritten):
        tensor.data.copy_(original)


def install(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
