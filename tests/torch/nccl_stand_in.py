"""A backend that fails as NCCL does, on CPUs. Call `install` in a node, and use one of the names.

- A collective returns before it has run. Whatever touches its tensors then waits for it.
- A dead peer raises nothing. The watchdog notes an error at the timeout, and aborts the group.
- An abort ends the running collectives with garbage, and later ones raise.
- A group connects at its first collective, with no timeout, and nothing interrupts that.

The data travels over a hidden gloo group. With `WITH_GLOO`, `send` and `recv` stand for what a job
on GPUs does with CPU tensors, and are plain gloo's.
"""

import contextlib
import json
import os
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType, _create_work_from_future
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from asyncrdzv.torch._c10d import abort, collectives, nccl

ALONE, WITH_GLOO = "cpu:fakenccl", "cuda:fakenccl_and_gloo,cpu:gloo"
_FOR_EVER = timedelta(days=1)
_NO_WAIT = SimpleNamespace(wait=lambda timeout=None: True)

#: For each collective that has not ended, in order: its event, and the memory that it uses.
_running = {}
_groups = []


def install():
    dist.Backend.register_backend("fakenccl", Group, devices=["cpu"])
    dist.Backend.register_backend("fakenccl_and_gloo", GroupWithGloo, devices=["cuda"])
    dist.is_nccl_available = lambda: True
    torch._C._distributed_c10d._dump_nccl_trace_json = _flight_recorder
    # Only this module sees a GPU, since all others would put tensors on it.
    stream = SimpleNamespace(synchronize=_synchronize)
    cuda = SimpleNamespace(is_initialized=lambda: True, current_stream=lambda: stream)
    nccl.torch = SimpleNamespace(cuda=cuda)

    def on_the_cpu(self, *args, real=collectives.Collectives.__init__):
        real(self, *args)
        self.device = "cpu"

    def tolist(self, real=torch.Tensor.tolist):
        _wait_for(self)
        return real(self)

    collectives.Collectives.__init__, torch.Tensor.tolist = on_the_cpu, tolist
    _WaitForResults().__enter__()


def installed(pipe, main, *args, **kwargs):
    """The `main` of a node that has the stand-in."""
    install()
    return main(pipe, *args, **kwargs)


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store, self.timeout, self._wire = store, timeout, None
        self._is_fatal = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in "13"
        self._error, self._aborted = ErrorType.SUCCESS, False
        self._progress = SimpleNamespace(enqueued=0, ended=0)
        self._name = self._description = ""

    def allreduce(self, tensors, *rest):
        return self._enqueue("allreduce", tensors, *rest)

    def broadcast(self, tensors, *rest):
        return self._enqueue("broadcast", tensors, *rest)

    def allgather(self, outputs, *rest):
        return self._enqueue("allgather", outputs, *rest)

    def all_gather_single(self, output, *rest):
        return self._enqueue("_allgather_base", output, *rest)

    def reduce_scatter_single(self, output, *rest):
        return self._enqueue("_reduce_scatter_base", output, *rest)

    def all_gather_single_coalesced(self, outputs, inputs, *_):
        return [self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)][-1]

    # The names before torch 2.13
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1)])
        _synchronize()
        return work

    def send(self, tensors, *rest):
        self._enqueue("send", tensors, *rest)
        return _NO_WAIT

    def recv(self, tensors, *rest):
        self._enqueue("recv", tensors, *rest)
        return _NO_WAIT

    def abort(self):
        self._aborted = True

    def shutdown(self):
        _synchronize()
        wires, self._wire = [self._wire] * bool(self._wire), None
        # Not at once, since a peer must not learn of it.
        closing = threading.Timer(10, lambda: [abort.close_gloo(each) for each in wires])
        closing.daemon = True
        closing.start()

    def set_timeout(self, timeout):
        self.timeout = timeout

    def get_error(self):
        return self._error

    def getBackendName(self):
        return "fakenccl"

    def getGroupName(self):
        return self._name

    group_name, group_desc = property(getGroupName), property(lambda self: self._description)

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, description):
        self._description = description

    def _get_backend(self, device):
        return self

    def _get_sequence_number_for_group(self):
        return self._progress.enqueued

    def _connect(self):
        """Only the wait for rank 0's id is one on the store, which a broken round ends."""
        self._store.get("id") if self.rank() else self._store.set("id", "1")
        self._store.add("connecting", 1)
        try:
            self._wire = dist.ProcessGroupGloo(self._store, self.rank(), self.size(), _FOR_EVER)
        except RuntimeError:
            threading.Event().wait()
        _groups.append(self._progress)

    def _enqueue(self, operation, outputs, *rest):
        if not self._wire:
            self._connect()
        if self._aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        self._progress.enqueued += 1
        earlier, ended = [*_running], threading.Event()
        _running[ended] = _memory_of((outputs, rest))
        start = getattr(self._wire, operation)

        def run():
            for each in earlier:
                each.wait()
            self._run(start, outputs, rest, garbles=operation != "send")
            self._progress.ended += 1
            del _running[ended]
            ended.set()

        threading.Thread(target=run, name="asyncrdzv_device", daemon=True).start()
        future = torch.futures.Future()
        future.set_result(outputs)
        return _create_work_from_future(future)

    def _run(self, start, outputs, rest, *, garbles):
        """On copies, so that gloo writes nothing after an abort."""
        copies = tree_map_only(torch.Tensor, lambda each: each.data.clone(), (outputs, *rest))
        done, began = threading.Event(), time.monotonic()

        def transfer():
            with contextlib.suppress(RuntimeError):
                start(*copies).wait()
                done.set()

        if not self._aborted:
            threading.Thread(target=transfer, name="asyncrdzv_wire", daemon=True).start()
        while not (done.wait(0.02) or self._aborted):
            if time.monotonic() - began > self.timeout.total_seconds():
                self.time_out()
        for output, copy in zip(tree_leaves(outputs), tree_leaves(copies[0]), strict=True):
            if done.is_set():
                output.data.copy_(copy)
            elif garbles:
                output.data.fill_(float("nan") if output.is_floating_point() else 113)

    def wait_until_the_others_connect(self):
        """For a rank that is to die while they do."""
        while self._store.add("connecting", 0) < self.size() - 1:
            time.sleep(0.02)

    def time_out(self):
        """What torch's watchdog does."""
        if self._is_fatal:
            os.abort()
        self._error = ErrorType.TIMEOUT
        self.abort()


class GroupWithGloo(Group):
    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, timeout)
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)

    def send(self, tensors, *rest):
        _wait_for(tensors)
        return self._gloo.send(tensors, *rest)

    def recv(self, tensors, *rest):
        return self._gloo.recv(tensors, *rest)

    def recv_anysource(self, tensors, *rest):
        return self._gloo.recv_anysource(tensors, *rest)


class _WaitForResults(TorchDispatchMode):
    """A GPU would queue the operation, and the host would wait a little later."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # That would double the cost.

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented
        _wait_for((args, kwargs))
        return function(*args, **kwargs or {})


def _memory_of(tree):
    plain = (each for each in tree_leaves(tree) if type(each) in (torch.Tensor, torch.nn.Parameter))
    return {each.untyped_storage().data_ptr() for each in plain}


def _wait_for(tree):
    if running := _running.copy():
        touched = _memory_of(tree)
        for ended in (each for each, memory in running.items() if memory & touched):
            ended.wait()


def _synchronize():
    for ended in [*_running]:
        ended.wait()


def _flight_recorder(includeCollectives):
    status = {
        number: {
            "last_enqueued_collective": str(each.enqueued),
            "last_completed_collective": str(each.ended),
        }
        for number, each in enumerate(_groups)
    }
    return json.dumps({"pg_status": status}).encode()
