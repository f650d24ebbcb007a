"""Either user's script with a large frozen tensor in its model, and a count of what is moved."""

import gc
import importlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from asyncrdzv.torch._snapshot import offload
from tests.torch import failpoints
from tests.trainers import texts

BASE_BYTES = 2**21


def main(folder, rendezvous, script, **options):
    facts = {"sent": 0, "copied": [], "overlapped": [], "wrappers": [], "after backward": []}
    gpt, finish = texts.gpt, texts.Diary.finish
    copy, sync, wrap = (
        offload.Offload.copy,
        dist._broadcast_coalesced,
        DistributedDataParallel.__init__,
    )

    def with_a_base():
        model = gpt()
        model.base = torch.nn.Parameter(torch.ones(BASE_BYTES // 4), requires_grad=False)
        return model

    def count_sent(*tensors):
        facts["sent"] += sum(each.nbytes for each in tensors) * (dist.get_world_size() > 1)

    def copy_and_count(self, pairs, values):
        """As on a GPU, an optimizer's step waits for the copy of its state."""
        copy(self, pairs, values)
        self._devices = {torch.device("cpu")}
        steady = self._guard_optimizers(values)
        facts["copied"].append(sum(source.nbytes for _, source in pairs))
        facts["overlapped"].append(
            sum(x.nbytes for _, x in pairs if (x.data_ptr(), x.nbytes) in steady)
        )

    def before_step(self, optimizer, *_):
        facts["after backward"].append(
            any(p.grad is not None for p in optimizer.param_groups[0]["params"])
        )
        self._exposed = []

    def wrap_and_count(self, *args, **kwargs):
        others = [each for each in gc.get_objects() if type(each) is DistributedDataParallel]
        facts["wrappers"].append(len(others) - 1)
        del others
        wrap(self, *args, **kwargs)

    texts.gpt, texts.Diary.finish = with_a_base, lambda *a, **k: finish(*a, **k, facts=facts)
    offload.Offload.copy, offload.Offload._before_step = copy_and_count, before_step
    DistributedDataParallel.__init__ = wrap_and_count
    dist._broadcast_coalesced = lambda group, xs, *rest: count_sent(*xs) or sync(group, xs, *rest)
    failpoints.before("broadcast", int, when=lambda _, block, source: count_sent(block))
    gc.freeze()
    importlib.import_module(f"tests.trainers.{script}").main(folder, rendezvous, **options)
