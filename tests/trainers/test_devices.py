"""Which GPU a worker takes. There is none, so these only see what is asked of `torch.cuda`."""

from unittest import mock

import pytest
import torch

from tests.torch.nodes import starter

pytestmark = pytest.mark.slow


def lightning_devices(pipe, cases):
    from asyncrdzv.lightning._environment import devices_up_to_local_rank

    def gpu(chosen, local_rank):
        with mock.patch.dict("os.environ", LOCAL_RANK=str(local_rank)):
            devices = devices_up_to_local_rank([torch.device("cuda", each) for each in chosen])
        return devices[local_rank].index

    found = []
    for visible, chosen in cases:
        with mock.patch("torch.cuda.device_count", return_value=visible):
            found.append([gpu(chosen, local_rank) for local_rank in range(4)])
    return found


def test_under_lightning_each_worker_has_its_own_gpu_whatever_devices_says():
    cases = [(4, [0]), (4, [0, 1, 2, 3]), (4, [2, 3]), (1, [0])]
    with starter() as start:
        found = start(lightning_devices, cases).recv()
    assert found == [[0, 1, 2, 3], [0, 1, 2, 3], [2, 3, 0, 1], [0, 0, 0, 0]]


def after_the_last_round(pipe, folder):
    from accelerate import PartialState
    from transformers import TrainingArguments

    from asyncrdzv.transformers._devices import go_on_alone

    args = TrainingArguments(folder)
    with (
        mock.patch.multiple("torch.cuda", is_available=lambda: True, device_count=lambda: 2),
        mock.patch("accelerate.state.check_cuda_p2p_ib_support"),
        mock.patch("torch.cuda.set_device") as set_device,
    ):
        go_on_alone(args, 1, torch.device("cuda:1"))
        return str(args.device), str(PartialState().device), str(set_device.mock_calls)


def test_after_training_with_transformers_a_worker_stays_on_its_gpu(tmp_path):
    with starter() as start:
        assert start(after_the_last_round, tmp_path).recv() == ("cuda:1", "cuda:1", "[]")
