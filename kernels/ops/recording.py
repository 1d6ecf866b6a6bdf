"""Repeats a function's kernel launches on other tensors, at a fraction of the host's time.

Most of an eager call's time goes to choosing and specialising kernels, and to allocating their
buffers. A model's layers make equal calls one after another, so only the first needs to pay that.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from moetune.kernels.ops.launch import Launch, is_compiling_only, noting_launches

# torch's allocator aligns every buffer to this.
BUFFER_ALIGNMENT = 512

# Makes one argument of a launch, from the call's tensors and then its buffers.
Binder = Callable[[Sequence[Any]], Any]


def replay_or_record(
    settings: Hashable, given: Sequence[Tensor | None], call: Callable[[], bool]
) -> None:
    """Has the effect of `call`, which reads and writes only the contiguous tensors `given`.

    `settings` holds all else that decides its launches. It returns whether it can be replayed,
    which it cannot if it has used a torch operator for more than allocating.
    """
    tensors = [each for each in given if each is not None]
    addresses = [each.data_ptr() for each in tensors]
    # Triton compiles other kernels for tensors that are not aligned.
    if any(address % 16 for address in addresses) or is_compiling_only():
        call()
        return
    outline = tuple([None if each is None else (each.dtype, each.shape) for each in given])
    aliases = tuple(map(addresses.index, addresses))
    slot = _slot(settings, tensors[0].device, outline, aliases)
    if slot:
        slot[0].replay(tensors)
        return
    with noting_launches() as launches:
        can_be_replayed = call()
    if launches and can_be_replayed:
        slot.append(Recording(launches, tensors))


@lru_cache(1024)
def _slot(*_key: Hashable) -> list["Recording"]:
    """Where the recording of such calls is kept. It is empty until one has been made."""
    return []


class Recording:
    """The `launches` of one call on `tensors`. Every other tensor in them is a scratch buffer.

    It keeps none of them alive.
    """

    def __init__(self, launches: Sequence[Launch], tensors: Sequence[Tensor]) -> None:
        self._device, self._tensor_count = tensors[0].device, len(tensors)
        self._places = {tensor.data_ptr(): place for place, tensor in enumerate(tensors)}
        self._offsets: list[int] = []
        self._scratch_bytes = 0
        self._launches = [
            (kernel[(*grid, 1, 1)[:3]], [self._binder(each) for each in arguments])
            for kernel, grid, arguments in launches
        ]

    def replay(self, tensors: Sequence[Tensor]) -> None:
        """Each tensor must have the dtype, sizes and alignment of the one that was recorded."""
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
        start = scratch.data_ptr()
        values = [*tensors, *[start + offset for offset in self._offsets]]
        for launch, binders in self._launches:
            launch(*[bind(values) for bind in binders])

    def _binder(self, argument: Any) -> Binder:
        if isinstance(argument, Tensor):
            return itemgetter(self._place_of(argument))
        if isinstance(argument, tuple):
            parts = [self._binder(part) for part in argument]
            return lambda values: tuple([bind(values) for bind in parts])
        if type(argument).__name__ == "TensorDescriptor":  # Triton and Gluon each have one.
            outline, place = _based_on(argument, None), self._places[argument.base.data_ptr()]
            return lambda values: _based_on(outline, values[place])
        return _constant(argument)

    def _place_of(self, tensor: Tensor) -> int:
        address = tensor.data_ptr()
        if address not in self._places:
            assert tensor._base is None, "a view of a buffer would be given memory of its own"
            self._places[address] = self._tensor_count + len(self._offsets)
            self._offsets.append(self._scratch_bytes)
            self._scratch_bytes += -(-tensor.nbytes // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
        return self._places[address]


def _constant(value: object) -> Binder:
    return lambda _: value


def _based_on(descriptor: Any, base: Tensor | None) -> Any:
    moved = copy.copy(descriptor)
    moved.base = base
    return moved
