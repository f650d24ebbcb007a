"""NCCL's watchdog raises nothing. With no GPU, a stand-in says what its backend would."""

from types import SimpleNamespace

from torch._C._distributed_c10d import ErrorType

from asyncrdzv import StaleRoundError
from asyncrdzv.torch import ElasticState, _compat, process_group, run_elastic
from asyncrdzv.torch._c10d import collectives
from tests.torch.nodes import job, starter


class NcclGroup:
    """Passes for one more group of this process."""

    group_name, error = "nccl", ErrorType.SUCCESS

    def __init__(self):
        real = _compat.all_groups
        _compat.all_groups = lambda: real() | {self: "cuda:nccl"}

    def abort(self):
        pass

    def _get_backend(self, device):
        return SimpleNamespace(get_error=lambda: self.error)

    def _get_sequence_number_for_group(self):
        return 0


def time_out_in_a_block(pipe, url):
    nccl = NcclGroup()
    with job(url, 1) as rendezvous:
        membership = rendezvous.join()
        for error in ErrorType.SUCCESS, ErrorType.TIMEOUT:
            with process_group(membership):
                nccl.error = error
            pipe.send("sound")


def test_process_group_raises_after_a_timeout(url):
    with starter() as start:
        node = start(time_out_in_a_block, url)
        assert node.recv() == "sound"
        assert isinstance(node.next(), StaleRoundError)


def time_out_in_a_step(pipe, url):
    def train(membership, state):
        if membership.round == 1:
            state.value = "sound"
            state.commit()
            nccl.error, state.value = ErrorType.TIMEOUT, "garbage"
            try:
                state.commit()
            finally:
                nccl.error = ErrorType.SUCCESS
        return membership.round, state.value

    def with_nccl(self, *args, real=collectives.Collectives.__init__):
        real(self, *args)
        self._nccl = True

    nccl, collectives.Collectives.__init__ = NcclGroup(), with_nccl
    return run_elastic(job(url, 1), train, ElasticState(value=None))


def test_a_commit_keeps_nothing_after_a_timeout(url):
    with starter() as start:
        assert start(time_out_in_a_step, url).recv() == (2, "sound")
