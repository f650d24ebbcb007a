"""The copy of a commit that is on a GPU goes to pinned host memory, beside the next step."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from asyncrdzv.torch._compat import write_count
from asyncrdzv.torch._snapshot.guard import plain_parts
from asyncrdzv.torch._state.details import Values
from asyncrdzv.torch._tensors.tree import is_dtensor, is_tensor, leaves

_GPU = "cuda"


class Offload:
    """Copies one commit at a time, and does not wait for the GPU. Call `wait` before reading it.

    Most blocks go on the program's own stream, so that its later kernels cannot overtake them. The
    state of torch's optimizers changes only in `step`. So that goes on a second stream, which runs
    beside the forward and backward passes, and for which `step` waits.
    """

    def __init__(self) -> None:
        self._second_streams: dict[torch.device, Any] = {}
        #: Until `wait`: the devices that are copying, and the memory that they read and write.
        self._devices: set[torch.device] = set()
        self._pairs: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
        self._events: list[Any] = []
        #: What the second streams read, with its counts of writes, until a step has waited.
        self._exposed: list[tuple[torch.Tensor, int]] = []
        self._hooks, self._lock = contextlib.ExitStack(), threading.Lock()
        self._is_whole = True
        #: False for good once the program has written to an optimizer's state outside a step.
        self._may_overlap = True

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], values: Values) -> None:
        """Copy the second tensor of each pair into the first. First `wait` for the last ones."""
        self._is_whole = True
        self._pairs = [pair for pair in pairs if pair[1].device.type == _GPU]
        self._devices = {source.device for _, source in self._pairs}
        for target, source in pairs:
            if source.device.type != _GPU:
                target.copy_(source)
        steady = self._guard_optimizers(values) if self._may_overlap and self._devices else set()
        for device in self._devices:
            self._send(device, [pair for pair in pairs if pair[1].device == device], steady)

    def wait(self) -> bool:
        """Until the last copy has arrived. False if the program may have spoilt it on the way."""
        is_whole = self.wait_aside()
        self._hooks.close()
        self._devices, self._pairs, self._events = set(), (), []
        return is_whole

    def wait_aside(self) -> bool:
        """`wait` for any other thread."""
        for event in self._events:
            event.synchronize()
        self._note_writes()
        return self._is_whole

    def _send(
        self,
        device: torch.device,
        pairs: list[tuple[torch.Tensor, torch.Tensor]],
        steady: set[tuple[int, int]],
    ) -> None:
        gpu = torch.get_device_module(device)
        if device not in self._second_streams:
            self._second_streams[device] = gpu.Stream(device)
        own, second = gpu.current_stream(device), self._second_streams[device]
        for stream in own, second:
            if stream is second:
                second.wait_stream(own)
            with gpu.stream(stream):
                for target, source in pairs:
                    if ((source.data_ptr(), source.nbytes) in steady) == (stream is second):
                        target.copy_(source, non_blocking=True)
        self._events.append(event := gpu.Event())
        event.record(second)

    def _guard_optimizers(self, values: Values) -> set[tuple[int, int]]:
        """Have their next steps wait. Returns the address and size of each of their tensors."""
        for each in filter(_changes_only_in_step, values.values()):
            self._hooks.enter_context(each.register_step_pre_hook(self._before_step))
            self._exposed += (
                (leaf, write_count(leaf))
                for state in each.state.values()
                for _, leaf in leaves(state)
                if (is_tensor(leaf) or is_dtensor(leaf)) and leaf.device in self._devices
            )
        parts = (part for tensor, _ in self._exposed for part in plain_parts(tensor))
        return {(part.data_ptr(), part.nbytes) for part in parts}

    def _before_step(self, *_: object) -> None:
        self._note_writes()
        for device in self._devices:
            stream = torch.get_device_module(device).current_stream(device)
            stream.wait_stream(self._second_streams[device])

    def _note_writes(self) -> None:
        with self._lock:
            if any(write_count(tensor) != count for tensor, count in self._exposed):
                self._is_whole = self._may_overlap = False
            self._exposed = []


def _changes_only_in_step(value: Any) -> bool:
    """A step that is replayed from a CUDA graph calls no hook."""
    return (
        isinstance(value, Optimizer)
        and type(value).__module__.startswith("torch.optim.")
        and not any(group.get("capturable") for group in value.param_groups)
    )
