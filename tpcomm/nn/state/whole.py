"""`WholeTensor`: a value of a state dict, which has the unsharded shape and holds one shard."""

import functools
import threading
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tag, Tensor

from tpcomm import torch_private
from tpcomm.communicator import Communicator
from tpcomm.nn.guard.enabled import guard_is_on
from tpcomm.nn.layout import Layout
from tpcomm.nn.shards import chunks, cut_like, is_dtensor, joined, local_values
from tpcomm.roll_call import roll_call
from tpcomm.torch_private import mapped_tensors, tree_leaves

REMEDY = "call tpcomm.full_state_dict(model) on all ranks, and use its plain tensors"
_HOLDER = "tpcomm_holder"  # (rank, rank count), on the shards in files that were saved with marks
# Operators that torch does not tag as pointwise, though they treat each element alone.
_UNTAGGED = {"alias", "copy", "detach", "fill", "zero", "_pin_memory", "_to_copy"}
_UNTAGGED |= {"empty_like", "full_like", "ones_like", "zeros_like"}


@functools.cache
def is_elementwise(op: Any) -> bool:
    """Whether the operator gives, on shards, the shards of its result on whole tensors."""
    if op.namespace != "aten" or {Tag.nondeterministic_seeded, Tag.inplace_view} & set(op.tags):
        return False
    name = op.overloadpacket.__name__
    base = name.removeprefix("_foreach_").removesuffix("_")
    if base in _UNTAGGED or base in ("equal", "max", "min"):  # these three are tagged, and reduce
        return base in _UNTAGGED
    packet = getattr(torch.ops.aten, base, None)
    kin = [getattr(packet, each) for each in packet.overloads()] if packet and base != name else []
    return any(Tag.pointwise in each.tags for each in (op, *kin))


@dataclass(frozen=True)
class Place:
    """Where a shard lies, its name for messages, and the thread that may communicate for it."""

    layout: Layout
    comm: Communicator
    name: str
    thread: int = field(default_factory=threading.get_ident)

    def __deepcopy__(self, memo: dict) -> "Place":
        return self

    def cuts_as(self, other: "Place") -> bool:
        return (self.layout, self.comm.rank) == (other.layout, other.comm.rank)


class WholeTensor(Tensor):
    """Stands for a whole tensor, of which this rank holds `shard`.

    Elementwise operations and torch.distributed.checkpoint work on the shard. Any other use gathers
    the tensor, if all ranks make it. Views are refused, since a write to one would be lost.
    """

    shard: Tensor
    place: Place
    is_loaded = False  # torch.distributed.checkpoint has read into it
    __torch_function__ = torch_private.no_torch_function

    def __new__(cls, shard: Tensor, place: Place) -> "WholeTensor":
        if shard.shape != place.layout.local_shape(place.comm.rank):
            raise ValueError(f"{place.name} has shape {list(shard.shape)}, unlike its layout")
        options = {"dtype": shard.dtype, "device": shard.device}
        with torch.inference_mode(False):  # or it could not be a view of one made outside that mode
            self = torch_private.wrapper_tensor(cls, place.layout.shape, **options)
        self.shard, self.place = shard, place
        return self

    def joined(self) -> Tensor:
        """Collective, and under FSDP2 over its mesh too. The plain tensor."""
        return self.place.layout.gather(joined(self.shard), self.place.comm)

    def _gathered(self) -> Tensor:
        """`joined`, for a caller that does not know it to be collective."""
        if threading.get_ident() != self.place.thread:
            self._refuse("gathered in a background thread")
        groups = self.shard.device_mesh.get_all_groups() if is_dtensor(self.shard) else []  # type: ignore[attr-defined]
        for group in (None, *groups):
            roll_call(self.place.comm, f"reading the sharded {self.place.name}", REMEDY, group)
        return self.joined()

    def _refuse(self, use: str) -> NoReturn:
        raise ValueError(f"{self.place.name} is sharded, and cannot be {use}: {REMEDY}")

    def _cut(self, x: Tensor) -> Tensor:
        """The part of the operand `x` that meets this shard."""
        if isinstance(x, WholeTensor):
            return x._shard_at(self.place, self.shard, self.shape)
        if x.ndim == 0:
            return x
        place = self.place
        return cut_like(self.shard, place.layout.shard(x.expand(self.shape), place.comm.rank))

    def _shard_at(self, place: Place, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        if self.place.cuts_as(place) and (is_dtensor(like) or not is_dtensor(self.shard)):
            return cut_like(like, self.shard)
        return cut_like(like, place.layout.shard(self._gathered().expand(shape), place.comm.rank))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        written = torch_private.written_operands(op, args, kwargs)
        first = next(x for x in (*written, *tensors) if isinstance(x, cls))
        if name in ("alias", "detach"):
            return cls(first.shard, first.place)
        if name == "is_pinned":
            return first.shard.is_pinned()
        if name == "new_empty" and tuple(args[1]) == first.shape:  # a checkpoint is being staged
            return cls(torch.empty_like(first.shard, **kwargs), first.place)
        if name.startswith("new_"):
            return op(local_values(first.shard), *args[1:], **kwargs)
        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, `to` and its like come here undivided
        if op.is_view or Tag.inplace_view in op.tags or op.namespace != "aten":
            first._refuse(f"given to {name}")
        torch_private.mark_written([x.shard for x in written if isinstance(x, cls)])

        if is_elementwise(op) and name.startswith("_foreach_") and len(args[0]) > 1:
            results = [
                op(*(x[at : at + 1] if isinstance(x, list) else x for x in args), **kwargs)
                for at in range(len(args[0]))
            ]
            return None if written else [each for (each,) in results]
        if is_elementwise(op) and all(x is first for x in written):
            read = (x.shape for x in tensors if x is not kwargs.get("out"))
            if torch.broadcast_shapes(*read) == first.shape:
                args, kwargs = mapped_tensors(first._cut, (args, kwargs))
                return mapped_tensors(lambda x: cls(x, first.place), op(*args, **kwargs))

        wholes: dict = {x: x._gathered() for x in dict.fromkeys(tensors) if isinstance(x, cls)}
        args, kwargs = mapped_tensors(lambda x: wholes.get(x, x), (args, kwargs))
        result = op(*args, **kwargs)
        for target in (x for x in written if isinstance(x, cls)):
            if wholes[target].shape != target.shape:
                target._refuse("resized")
            target.shard.copy_(target._cut(wholes[target]))
        return result

    # What would reach the memory without an operator

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._gathered().cpu().__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WholeTensor({self.place.name}, {list(self.shape)}, shard={self.shard!r})"

    def numpy(self, *, force: bool = False) -> Any:
        array = self._gathered().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> list:
        return self._gathered().tolist()

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._gathered().contiguous(*args, **kwargs)

    def _refuse_memory(self, *_: Any, **__: Any) -> NoReturn:
        self._refuse("used as a block of memory")

    # Writers ask `is_contiguous` just before they read through the pointer, which is null.
    is_contiguous = __dlpack__ = apply_ = map_ = map2_ = share_memory_ = _refuse_memory
    data = property(Tensor.detach, _refuse_memory)

    def untyped_storage(self) -> Any:
        """Empty, at the shard's address, by which savers tell tied weights from others."""
        storage = local_values(self.shard).untyped_storage()
        return storage if self.is_meta else storage[:0]

    # torch.distributed.checkpoint

    def _chunks(self, owned: bool) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        held = chunks(self.shard, self.place.layout, self.place.comm.rank, owned=owned)
        return [ChunkStorageMetadata(offsets, values.shape) for offsets, values in held]

    def __create_chunk_list__(self) -> list[Any]:
        self.is_loaded = True  # only a load asks
        return self._chunks(owned=False)

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        if not dist.is_initialized() or dist.get_world_size() < self.place.comm.size:
            raise ValueError(
                "without a process group, torch.distributed.checkpoint would save one rank's shard "
                f"of {name}: call torch.distributed.init_process_group first, or use tpcomm.save"
            )
        properties = metadata.TensorProperties(self.dtype)
        return [  # only the owner writes a shared KV head, which FSDP2 may cut differently on each
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self._chunks(owned=True)
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return dict(chunks(self.shard, self.place.layout, self.place.comm.rank))[index.offset]


def is_unmarked_shard(value: Tensor, layout: Layout) -> bool:
    """Whether `value` is a shard that does not say whose it is. The same on all ranks."""
    assert layout.split is not None
    is_telling = max(layout.split.sizes) < layout.split.length
    return is_telling and value.shape != layout.shape and not is_marked(value)


def is_marked(value: Tensor) -> bool:
    """Whether `value` is a shard from a file that says which rank saved it."""
    return _HOLDER in vars(value)


def fitted(value: Tensor, target: Tensor, place: Place) -> Tensor:
    """What to load into the shard `target`, from a `value` that is the whole or this rank's shard.

    Collective if `value` is a `WholeTensor` that is cut in another way.

    Raises:
        ValueError: `value` is marked as another rank's shard.
    """
    layout, here = place.layout, (place.comm.rank, place.comm.size)
    if is_marked(value):
        if (holder := tuple(vars(value)[_HOLDER])) != here and guard_is_on():
            raise ValueError(
                f"{place.name} is the shard of rank {holder[0]} of {holder[1]}, but this is rank "
                f"{here[0]} of {here[1]}: load each rank's own file, and save it again"
            )
        value = value.detach()
    elif isinstance(value, WholeTensor):
        if value.shape != layout.shape:
            value._refuse(f"loaded into a tensor of shape {list(layout.shape)}")
        return value._shard_at(place, target, layout.shape)
    elif value.shape == layout.shape != target.shape:
        value = layout.shard(value.detach(), here[0])
    return cut_like(target, value) if value.shape == target.shape else value
