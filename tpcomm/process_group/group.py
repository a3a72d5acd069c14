"""The methods that torch.distributed calls, under the names of each version of torch."""

from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Work

from tpcomm.process_group import collectives as do
from tpcomm.process_group.collectives import Reduction
from tpcomm.process_group.runner import Runner

NAME = "tpcomm"

Tensors = list[Tensor]
Nested = list[list[Tensor]]  # one list, or none on a rank that is not the root

# Untyped, because torch's stubs give these methods overloads that no Python subclass can have.
_Base: Any = dist.ProcessGroup


class ProcessGroup(_Base):
    supports_splitting = supports_coalescing = False  # asked of what `_get_backend` gives

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._runner = Runner(store, rank, size, timeout.total_seconds())
        self._run = self._runner.run
        self._name = self._description = ""

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        opts = opts or dist.AllreduceOptions()
        return self._run(do.all_reduce, tensors, (), opts.asyncOp, Reduction.of(opts.reduceOp))

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        op = Reduction.of(opts.reduceOp)
        return self._run(do.reduce, tensors, (), opts.asyncOp, op, opts.rootRank)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._run(do.broadcast, tensors, (), opts.asyncOp, opts.rootRank)

    def allgather(self, outputs: Nested, inputs: Tensors, opts: Any = None) -> Work:
        return self._run(do.all_gather, outputs[0], inputs, opts is None or opts.asyncOp)

    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._run(do.all_gather_whole, outputs, inputs, opts is None or opts.asyncOp)

    def reduce_scatter(self, outputs: Tensors, inputs: Nested, opts: Any) -> Work:
        op = Reduction.of(opts.reduceOp)
        return self._run(do.reduce_scatter, outputs, inputs[0], opts.asyncOp, op)

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        op = Reduction.of(opts.reduceOp)
        return self._run(do.reduce_scatter_whole, outputs, inputs, opts.asyncOp, op)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._run(do.all_to_all, outputs, inputs, opts.asyncOp)

    def all_to_all_single(
        self, output: Tensor, x: Tensor, arriving: list[int], leaving: list[int], opts: Any
    ) -> Work:
        return self._run(do.all_to_all_whole, [output], [x], opts.asyncOp, arriving, leaving)

    def gather(self, outputs: Nested, inputs: Tensors, opts: Any) -> Work:
        mine = outputs[0] if outputs else []
        return self._run(do.gather, mine, inputs, opts.asyncOp, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: Nested, opts: Any) -> Work:
        mine = inputs[0] if inputs else []
        return self._run(do.scatter, outputs, mine, opts.asyncOp, opts.rootRank)

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        return self._run(do.send, (), tensors, True, dst, tag, key=("send", dst))

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> Work:
        return self._run(do.recv, tensors, (), True, src, tag, key=("recv", src))

    def recv_anysource(self, tensors: Tensors, tag: int) -> NoReturn:
        raise ValueError("the tpcomm backend cannot receive from any source: give recv a src")

    def barrier(self, opts: Any = None) -> Work:
        return self._runner.barrier(opts is None or opts.asyncOp)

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
