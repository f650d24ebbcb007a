"""A training loop with all the usual parts, and a hook between any two of them."""

import contextlib
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.functional import linear
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from asyncrdzv.torch import ElasticSampler, ElasticState

SAMPLES, BATCH, ACCUMULATE, EPOCHS = 48, 8, 2, 4
STEPS = EPOCHS * SAMPLES // BATCH // ACCUMULATE
#: How often an undisturbed run calls the hook.
POINTS = STEPS * 8 + EPOCHS * 5


class Mixed(nn.Linear):
    """Computes in bfloat16, row by row and with float64 gradients, alike at any world size."""

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            rows = [linear(row.float(), self.weight.float(), self.bias.float()) for row in x]
        return torch.stack(rows).double()


class Training:
    """With `noisy`, the model has batch norm and dropout, and so depends on the world size.

    With `sharded` it is made in each round, and attached: "fsdp", or "hsdp" for two replicas
    whenever the world size is even.
    """

    def __init__(self, seed, *, noisy=False, sharded=None, workers=1):
        torch.manual_seed(0)
        inputs = torch.randn(SAMPLES, 3, dtype=torch.float64)
        self.data = TensorDataset(inputs, inputs.prod(1, keepdim=True), torch.arange(SAMPLES))
        self.noisy, self.sharded, self.workers = noisy, sharded, workers
        self.state = ElasticState(
            **{} if sharded else self._build(seed),
            scaler=torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=5),
            sampler=ElasticSampler(self.data, BATCH),
            seen=torch.zeros(EPOCHS, SAMPLES),
            scores=[],
            step=0,
            met=set(),
        )
        #: Called between any two parts of the loop.
        self.point = lambda: None
        #: By step: the nodes that training waits for there.
        self.awaited = {}
        self.on_waiting = lambda missing: None

    def train(self, membership, state):
        self._wait_for_newcomers(membership, state)
        if self.sharded:
            # After the first step the weights are wrong, so only attach can lead to the right ones.
            state.attach(**self._build(state.step, membership.world_size))
            ddp = state.model
        else:
            ddp = DistributedDataParallel(state.model, init_sync=False)
        loader = DataLoader(
            self.data,
            batch_sampler=state.sampler,
            num_workers=self.workers,
            multiprocessing_context="fork" if self.workers else None,
        )
        for epoch in range(state.sampler.epoch, EPOCHS):
            state.sampler.set_epoch(epoch)
            for number, (x, y, indices) in enumerate(state.sampler.track(loader), 1):
                self.point()
                self._backward(ddp, state, x, y, sync=number % ACCUMULATE == 0)
                self.point()
                seen = torch.bincount(indices, minlength=SAMPLES)
                dist.all_reduce(seen)
                state.seen[epoch] += seen
                if number % ACCUMULATE == 0:
                    self._step(state, membership.world_size)
                    self._wait_for_newcomers(membership, state)
            self._between_epochs(state)
        return self.outcome()

    def outcome(self):
        state = self.state
        return {
            "weights": whole(state.model.parameters()),
            "moments": whole(state.optimizer.state[p]["exp_avg"] for p in state.model.parameters()),
            "rate": state.optimizer.param_groups[0]["lr"],
            "scale": state.scaler.get_scale(),
            "scores": state.scores,
            "seen": state.seen.tolist(),
            "step": state.step,
        }

    def _build(self, seed, world_size=None):
        torch.manual_seed(seed)
        middle = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if self.noisy else []
        model = nn.Sequential(Mixed(3, 8), *middle, nn.Tanh(), Mixed(8, 1)).double()
        if self.sharded:
            replicas = 2 if self.sharded == "hsdp" and world_size % 2 == 0 else 1
            shape = (replicas, world_size // replicas) if replicas > 1 else (world_size,)
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copy", "cut")[-len(shape) :])
            for part in model[0], model:
                fully_shard(part, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def _backward(self, ddp, state, x, y, sync):
        with contextlib.nullcontext() if sync or self.sharded else ddp.no_sync():
            loss = (ddp(x) - y).square().sum() / (BATCH * ACCUMULATE)
            state.scaler.scale(loss).backward()

    def _step(self, state, world_size):
        state.scaler.unscale_(state.optimizer)
        self.point()
        for parameter in state.model.parameters():
            parameter.grad *= world_size  # DDP has averaged the ranks' sums.
        nn.utils.clip_grad_norm_(state.model.parameters(), 0.5)
        dist.barrier()
        state.scaler.step(state.optimizer)
        self.point()
        state.scaler.update()
        state.optimizer.zero_grad()
        state.step += 1
        self.point()
        state.commit()
        self.point()

    def _between_epochs(self, state):
        self.point()
        state.model.eval()
        with torch.no_grad():
            x, y, _ = self.data[:]
            score = (state.model(x) - y).square().mean()
        self.point()
        dist.broadcast(score, 0)
        state.scores.append(score.item())
        state.model.train()
        self.point()
        state.schedule.step()
        self.point()
        state.commit()
        self.point()

    def _wait_for_newcomers(self, membership, state):
        while missing := set(self.awaited.get(state.step, ())) - state.met:
            self.on_waiting(missing)
            state.met |= {node.node_id for node in membership.nodes()}
            time.sleep(0.02)
            state.commit()


def whole(tensors):
    tensors = [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]
    return torch.cat([each.flatten() for each in tensors]).tolist()


def assert_same(outcome, expected):
    assert outcome["seen"] == [[1] * SAMPLES] * EPOCHS
    assert (outcome["step"], outcome["rate"]) == (STEPS, 0.05 / 2**EPOCHS)
    assert outcome["scale"] == expected["scale"]
    for name in ("weights", "moments", "scores"):
        torch.testing.assert_close(outcome[name], expected[name], atol=1e-9, rtol=0)
