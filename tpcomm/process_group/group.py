"""The methods that torch.distributed calls, under the names of each version of torch."""

import contextlib
import inspect
import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Work

from tpcomm.process_group import collectives as do
from tpcomm.process_group.collectives import Reduction
from tpcomm.process_group.handle import Finished, Handle, ReceiveHandle
from tpcomm.process_group.observers import is_observed, observed, until_it_returns
from tpcomm.process_group.runner import Runner
from tpcomm.torch_private import in_profiler, never_compile

NAME = "tpcomm"
_SUM = dist.ReduceOp.SUM

Tensors = list[Tensor]
Nested = list[list[Tensor]]  # one list, or none on a rank that is not the root

# Untyped, because torch's stubs give these methods overloads that no Python subclass can have.
_Base: Any = dist.ProcessGroup


class ProcessGroup(_Base):
    supports_splitting = supports_coalescing = False  # asked of what `_get_backend` gives

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._runner = Runner(store, rank, size, timeout.total_seconds())
        self._is_configured = False
        self._name = self._description = ""

    def _call(self, name: str, start: Callable[..., Work], first: Any, *rest: Any) -> Work:
        """`start(first, *rest)`, as the call `name`. Every call of torch's passes through here."""
        if not self._is_configured:
            self._check_configuration()
        if not is_observed():
            return start(first, *rest)
        lists = (each for each in (first, *rest) if isinstance(each, list) and each)
        with observed(name, next((each for each in lists if isinstance(each[0], Tensor)), [])):
            return start(first, *rest)

    def _run(self, name: str, function: Callable[..., None], *arguments: Any) -> Work:
        """`arguments` are those of `Runner.run`: outputs, inputs, `is_async` and more."""
        if arguments[2] and in_profiler():
            function, name = until_it_returns(name, function), "enqueue"
        return self._call(name, self._runner.run, function, *arguments)

    def _check_configuration(self) -> None:
        """torch tells a backend nothing of the string that chose it, until the group is made."""
        self._is_configured = True
        # torch raises for a group that was made without its functions, or has been destroyed.
        with contextlib.suppress(ValueError, TypeError):
            pairs = dist.get_backend_config(self).split(",")
            if self.rank() == 0 and any(not pair.endswith(f":{NAME}") for pair in pairs):
                logging.getLogger("tpcomm").warning(
                    "tpcomm: torch gives this backend every device of a group, so with %r it "
                    "carries both CPU and CUDA tensors. For another backend, make a second group",
                    ",".join(pairs),
                )

    # Beside its options, torch may pass one tensor for a list of them, and a bare op or root.

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None, op: Any = _SUM) -> Work:
        how = Reduction.of(op if opts is None else getattr(opts, "reduceOp", opts))
        return self._run("all_reduce", do.all_reduce, _listed(tensors), (), _is_async(opts), how)

    def reduce(self, tensors: Tensor | Tensors, opts: Any, op: Any = _SUM) -> Work:
        how = Reduction.of(getattr(opts, "reduceOp", op)), _root(opts)
        return self._run("reduce", do.reduce, _listed(tensors), (), _is_async(opts), *how)

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None, root: int = 0) -> Work:
        root = root if opts is None else _root(opts)
        return self._run("broadcast", do.broadcast, _listed(tensors), (), _is_async(opts), root)

    def allgather(self, outputs: Any, inputs: Tensor | Tensors, opts: Any = None) -> Work:
        outputs = outputs if isinstance(inputs, Tensor) else outputs[0]
        return self._run("all_gather", do.all_gather, outputs, _listed(inputs), _is_async(opts))

    def allgather_coalesced(self, outputs: Nested, inputs: Tensors, opts: Any = None) -> Work:
        flat = [out for from_one_rank in outputs for out in from_one_rank]
        return self._run("all_gather", do.all_gather, flat, inputs, _is_async(opts))

    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run("all_gather", do.all_gather_whole, outputs, inputs, _is_async(opts))

    def reduce_scatter(self, outputs: Tensors, inputs: Nested, opts: Any) -> Work:
        op = Reduction.of(opts.reduceOp)
        return self._run(
            "reduce_scatter", do.reduce_scatter, outputs, inputs[0], _is_async(opts), op
        )

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        op = Reduction.of(opts.reduceOp)
        return self._run(
            "reduce_scatter", do.reduce_scatter_whole, outputs, inputs, _is_async(opts), op
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run("all_to_all", do.all_to_all, outputs, inputs, _is_async(opts))

    def all_to_all_single(
        self, output: Tensor, x: Tensor, arriving: list[int], leaving: list[int], opts: Any = None
    ) -> Work:
        return self._run(
            "all_to_all", do.all_to_all_whole, [output], [x], _is_async(opts), arriving, leaving
        )

    def gather(self, outputs: Any, inputs: Tensor | Tensors, opts: Any) -> Work:
        mine = outputs if isinstance(inputs, Tensor) or not outputs else outputs[0]
        return self._run("gather", do.gather, mine, _listed(inputs), _is_async(opts), _root(opts))

    def scatter(self, outputs: Tensor | Tensors, inputs: Any, opts: Any) -> Work:
        mine = inputs if isinstance(outputs, Tensor) or not inputs else inputs[0]
        return self._run(
            "scatter", do.scatter, _listed(outputs), mine, _is_async(opts), _root(opts)
        )

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        return self._call("send", self._runner.send, tensors, dst, tag)

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> Work:
        return self._call("recv", self._runner.recv, tensors, src, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._call("recvAnySource", self._runner.recv, tensors, None, tag)

    def barrier(self, opts: Any = None) -> Work:
        return self._call("barrier", self._runner.barrier, _is_async(opts))

    allreduce_coalesced = allreduce
    # The names in torch 2.11.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def shutdown(self) -> None:
        self._runner.close(finish=True)

    def abort(self) -> None:
        self._runner.close(finish=False)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _root(opts: Any) -> int:
    return getattr(opts, "rootRank", opts)


# torch.compile would trace into these, where with a backend in C++ it has nothing to trace.
for _class in (ProcessGroup, Finished, Handle, ReceiveHandle):
    for _method in filter(inspect.isfunction, vars(_class).values()):
        never_compile(_method)
