"""Building a model on the CPU with the draws of a usual build, and none of its memory.

Memory that is allocated and never written costs nothing. So each write to a new tensor is noted,
with the random generator's state, and is carried out only when that tensor is asked for.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pinfold.engines.torch.filling import MakeTensor


class _Write(NamedTuple):
    operation: Any
    view: Any
    """The part of the tensor that is written. Only its type, shape, strides and offset count."""
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    generator_state: Any


def built_lazily(build: Callable[[], Any]) -> MakeTensor:
    """Call `build`, and return a function that gives any tensor of the model that it returns."""
    with _Deferring() as deferring:
        model = build()
    tensors = dict(model.named_parameters()) | dict(model.named_buffers(remove_duplicate=False))
    return lambda name: deferring.value_of(tensors[name].detach())


class _Deferring(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._writes: dict[Any, list[_Write]] = {}
        """The writes that are still owed to each storage."""
        self._scratch = torch.UntypedStorage(0)
        """Where draws go. If it were freed each time, the next tensor would get its used pages."""

    def __torch_dispatch__(self, op: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        named = named or {}
        leaves = tree_leaves((given, named))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        is_plain = len(tensors) == 1 and not any(isinstance(e, torch.Generator) for e in leaves)
        is_write = torch.Tag.inplace in op.tags and torch.Tag.inplace_view not in op.tags
        if is_write and is_plain and (storage := given[0].untyped_storage()) in self._writes:
            write = _Write(op, given[0].detach(), given[1:], named, torch.get_rng_state())
            self._writes[storage].append(write)
            if torch.Tag.nondeterministic_seeded in op.tags:  # The generator must move on as usual.
                if self._scratch.nbytes() < storage.nbytes():
                    self._scratch = torch.UntypedStorage(storage.nbytes())
                op(_in(self._scratch, write.view), *given[1:], **named)
            return given[0]
        for tensor in () if op.is_view else tensors:
            storage = tensor.untyped_storage()
            _carry_out(self._writes.pop(storage, []), storage)
        result = op(*given, **named)
        if op is torch.ops.aten.empty.memory_format and result.is_cpu:
            self._writes[result.untyped_storage()] = []
        return result

    def __exit__(self, *failure: object) -> None:
        self._scratch = torch.UntypedStorage(0)
        super().__exit__(*failure)

    def value_of(self, tensor: Any) -> Any:
        """Return a tensor's value, in memory of its own if it has yet to be written."""
        if (writes := self._writes.get(tensor.untyped_storage())) is None:
            return tensor
        storage = torch.UntypedStorage(tensor.untyped_storage().nbytes())
        _carry_out(writes, storage)
        return _in(storage, tensor)


def _carry_out(writes: list[_Write], storage: Any) -> None:
    for write in writes:
        with torch.random.fork_rng([]):
            torch.set_rng_state(write.generator_state)
            write.operation(_in(storage, write.view), *write.arguments, **write.options)


def _in(storage: Any, view: Any) -> Any:
    """Return a tensor that lies in `storage` as `view` does in its own."""
    empty = torch.empty(0, dtype=view.dtype)
    return empty.set_(storage, view.storage_offset(), view.shape, view.stride())
