"""A trainer sends each new version of its weights to rollout workers that come and go.

Try: python examples/rollouts.py
"""

import asyncio
import os
import signal
from contextlib import suppress

import torch

from asyncrdzv import JobFinishedError, LocalEtcd, Rendezvous, StaleRoundError, launch
from asyncrdzv.torch import async_group

JOB = {"run_id": "weights", "min_nodes": 1, "max_nodes": 16, "last_call": 0}


def make_policy():
    layers = torch.nn.Linear(8, 256), torch.nn.Tanh(), torch.nn.Linear(256, 2)
    policy = torch.nn.Sequential(*layers)
    policy.register_buffer("version", torch.tensor(0))  # It travels with the weights.
    return policy


def describe(weights):
    total = sum(tensor.double().sum() for tensor in weights.values())
    return f"version {weights['version']} with sum {total:.9f}"


async def trainers_rank(membership):
    for node in await membership.nodes():
        if node.node_id == "trainer":
            return node.rank
    await membership.changed()
    raise StaleRoundError("this round has no trainer")


async def rollout_worker():
    policy = make_policy()
    async with Rendezvous.from_env() as node:
        with suppress(JobFinishedError):
            while True:
                membership = await node.join()
                with suppress(StaleRoundError):
                    source = await trainers_rank(membership)
                    async with async_group(membership) as group:
                        while True:
                            # It overwrites all of these tensors, or after a failure none.
                            await group.broadcast(policy.state_dict().values(), source)
                            actions = policy(torch.randn(32, 8)).argmax(dim=1)  # The rollout.
                            print(f"took {len(actions)} actions on {describe(policy.state_dict())}")


class Trainer:
    """Trains in one task and sends in another, so that no worker can hold training up."""

    def __init__(self):
        self.policy = make_policy()
        self.optimizer = torch.optim.SGD(self.policy.parameters(), lr=0.01)
        self.newest = None
        self.has_news = asyncio.Event()
        #: The round and the number of workers, for each version that all of them have received.
        self.deliveries = asyncio.Queue()

    def step(self):
        """Stands in for learning from rollouts. Returns a copy of the new weights."""
        self.optimizer.zero_grad()
        (self.policy(torch.randn(32, 8)) - 1).square().mean().backward()
        self.optimizer.step()
        self.policy.version += 1
        return {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}

    async def train(self):
        while True:
            self.newest = await asyncio.to_thread(self.step)
            print(f"trained {describe(self.newest)}", flush=True)
            self.has_news.set()
            await asyncio.sleep(0.2)

    async def send(self, node):
        while True:
            membership = await node.join()
            with suppress(StaleRoundError):
                async with async_group(membership) as group:
                    while membership.state == "current":  # Or a worker has come or gone.
                        await self.has_news.wait()
                        self.has_news.clear()
                        await group.broadcast(self.newest.values(), membership.rank)
                        self.deliveries.put_nowait((membership.round, group.world_size - 1))

    async def reaches(self, workers, after_round=0):
        """Wait until so many workers have received a version, and return that round."""
        while True:
            round, count = await self.deliveries.get()
            if count == workers and round > after_round:
                print(f"round {round} reaches {workers} of the workers", flush=True)
                return round


async def main():
    trainer = Trainer()
    async with (
        LocalEtcd() as etcd,
        Rendezvous(etcd.url, node_id="trainer", **JOB) as node,
        launch(rollout_worker, url=etcd.url, **JOB) as run,
        asyncio.TaskGroup() as tasks,
    ):
        training, sending = map(tasks.create_task, (trainer.train(), trainer.send(node)))
        round = await trainer.reaches(1)
        await run.resize(2)
        round = await trainer.reaches(2, round)
        print("killing a worker", flush=True)
        os.kill(run.pids[0], signal.SIGKILL)
        round = await trainer.reaches(2, round)
        await run.resize(1)
        await trainer.reaches(1, round)
        await node.finish()
        training.cancel()
        sending.cancel()
        await run.wait()


if __name__ == "__main__":
    asyncio.run(main())
