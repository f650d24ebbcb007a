"""Checksums, replicas and refusals. Each function gets a folder and etcd's URL."""

import asyncio
import importlib
import inspect
import logging
import os
import signal
import unittest
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import trl
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

import asyncrdzv.transformers
from asyncrdzv import BlockingRendezvous, ConfigError, Job, StateMismatchError
from asyncrdzv._adapters.checksums import checksum
from asyncrdzv.transformers import ElasticTrainer
from tests.torch import failpoints
from tests.trainers import hugging_face_setups as hf
from tests.trainers import lightning_setups as pl
from tests.trainers import stages
from tests.trainers.stages import calm, crash_in, in_forks, on_ranks, same

_OTHER_WAY = "rendezvous=.*let `asyncrdzv run` or torchrun restart"


def _refused(text, setup, folder, *arguments, **options):
    with pytest.raises(ConfigError, match=text):
        setup(folder, pytest.fail, *arguments, **options)


def _rendezvous(url, name="job", size=1):
    importlib.reload(asyncrdzv.transformers)  # It reads the environment, which has changed since.
    return BlockingRendezvous(url, run_id=name, min_nodes=1, max_nodes=size, last_call=60)


def stored_checksums_never_change(folder, url):
    square = torch.arange(4.0).view(2, 2)
    values = [square, square.T, square.bfloat16(), torch.tensor(3), 3, 0.5, "text", None]
    assert [checksum(each) for each in values] == [
        3333302244223818591,
        8932040241193364793,
        13022659561282364898,
        5769420509110652565,
        1842515611,
        2258563469,
        1071480926,
        634125391,
    ]


def a_load_that_does_not_give_back_the_state_raises(folder, url):
    setup = hf.lora_and_a_layer
    crash_in(4, setup, f"{folder}/hf")
    checkpoint = Path(folder, "hf/checkpoint-3")
    saved = torch.load(checkpoint / "elastic_state.pt")["values"]
    assert list(saved) == ["model.base_model.model.model.norm.weight"]  # Not the frozen base

    def with_another_base(*where):
        model = hf.model_with_lora_and_a_layer()
        model.get_input_embeddings().weight.data[0, 0] += 1
        return hf.train(model, *where)

    with pytest.raises(StateMismatchError, match=r"checkpoint-3 .* model\.\S*embed_tokens\.weight"):
        with_another_base(f"{folder}/hf", pytest.fail)
    optimizer = torch.load(checkpoint / "optimizer.pt")
    optimizer["state"][1]["exp_avg"] += 1
    torch.save(optimizer, checkpoint / "optimizer.pt")
    with pytest.raises(StateMismatchError, match=r"back optimizer\.1\.exp_avg\. "):
        setup(f"{folder}/hf", pytest.fail)

    crash_in(4, pl.fit, f"{folder}/pl")
    snapshot = torch.load(path := f"{folder}/pl/elastic/step-4.ckpt")
    snapshot["state_dict"]["head.bias"][0] += 1e-6
    torch.save(snapshot, path)
    stages.Average.load_state_dict = lambda self, saved: setattr(self, "total", saved["total"])
    with pytest.raises(StateMismatchError, match=r"back model\.head\.bias, extra_average\.count\."):
        pl.fit(f"{folder}/pl", pytest.fail)


def replicas_are_compared_at_each_checkpoint(folder, url):
    def hugging_face(folder, **options):
        def diverge(step, model):
            model.lm_head.weight.data[0, 0] += dist.get_rank() * (step == 5)

        settings = {"max_steps": 6}
        hf.train(hf.language_model(), folder, calm, None, settings, diverge, **options)

    class Diverging(pl.Module):
        def __init__(self, at_step):
            super().__init__(at_step)
            self.backbone = torch.nn.BatchNorm1d(6)  # Its buffers may differ.

        def on_before_optimizer_step(self, _):
            self.head.bias.data += dist.get_rank() * (self.global_step == 4)

    def lightning(folder, **options):
        pl.fit(folder, calm, Diverging, per_device=3, max_steps=6, **options)

    def work():
        for train, name, last in (
            (hugging_face, "lm_head.weight", "checkpoint-3"),
            (lightning, "head.bias", "elastic/step-4.ckpt"),
        ):
            with pytest.raises(StateMismatchError, match=rf"ranks \[1\] differ .* model\.{name},"):
                train(f"{folder}/{name}")
            assert Path(folder, name, last).exists()
            assert not list(Path(folder, name).rglob("*[-=]6*"))
            train(f"{folder}/{name}", check_replicas=False)

    on_ranks(2, work)


def a_commit_repairs_a_rank_that_has_diverged(folder, url):
    def flip(parameter, step):
        if (step, dist.get_rank()) == (2, 1) and not flipped:
            flipped.append(parameter.data.add_(1e-3))

    class Flipping(pl.Module):
        def on_train_batch_end(self, *_):
            flip(self.head.bias, self.global_step)

    def hugging_face(name, **elastic):
        def after_step(step, model):
            flip(model.model.norm.weight, step)

        settings = {"max_steps": 3}
        return hf.train(hf.language_model(), name, calm, None, settings, after_step, **elastic)

    def lightning(name, **elastic):
        return pl.fit(name, calm, Flipping, max_steps=3, **elastic)

    def node(train, _):
        rendezvous = _rendezvous(url, train.__name__, 3)
        with unittest.TestCase().assertLogs("asyncrdzv", logging.WARNING) as logs:
            result = train(f"{folder}/{train.__name__}", rendezvous=rendezvous)
        assert any("has diverged: state.model" in line for line in logs.output), logs.output
        return result["weights"]

    flipped = []
    for train in hugging_face, lightning:
        first, *others = in_forks(3, partial(node, train))
        same(others, [first, first], atol=0, rtol=0)


def sigterms_on_both_sides_of_a_vote_leave_the_last_step_in_a_checkpoint(folder, url):
    def node(name, setup, _):
        steps, preempt = [], partial(signal.raise_signal, signal.SIGTERM)

        def at_step(step):
            if step == 1 and step not in steps:
                preempt() if dist.get_rank() else failpoints.before("publish", preempt)
            steps.append(step)

        with pytest.raises(SystemExit, match="143"):
            setup(f"{folder}/{name}", at_step, rendezvous=_rendezvous(url, name, 2))
        return max(steps) + 1

    for name, setup, checkpoint in (
        ("hf", hf.added_adapter, "checkpoint-{}/trainer_state.json"),
        ("pl", pl.fit, "elastic/step-{}.ckpt"),
    ):
        first, last = sorted(in_forks(2, partial(node, name, setup)))
        assert (first, last) in ((2, 2), (2, 3))  # The second node may take one more step alone.
        assert Path(folder, name, checkpoint.format(last)).exists()


def what_the_ranks_drew_at_random_and_wider_moments_come_back(folder, url):
    class WideMomentum(torch.optim.Optimizer):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                state = self.state[parameter]
                state["sum"] = state.get("sum", 0) + parameter.grad.double() / 3
                parameter.data -= state["sum"].float()

    def setup(seed, at_step):
        model = peft.get_peft_model(hf.language_model(), hf.lora())
        torch.manual_seed(seed + dist.get_rank())
        model.get_output_embeddings().weight.normal_()
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizers = WideMomentum(trained, {"lr": 1}), None
        result = hf.train(model, folder, at_step, None, {"max_steps": 3}, optimizers=optimizers)
        return result["weights"], [each["sum"] for each in optimizers[0].state.values()]

    (trained, _), (loaded,) = (
        on_ranks(2, partial(setup, 0, calm)),
        on_ranks(1, partial(setup, 5, pytest.fail)),
    )
    same(loaded, trained, atol=0, rtol=0)


def losses_are_those_of_the_plain_trainers(folder, url):
    """With the same micro-batches. Plain `Trainer` needs one, or it adds up the router's losses."""

    def weights(name, kind, config, model, data, micro, **options):
        settings = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 2, "learning_rate": 0.5}
        settings |= {"train_sampling_strategy": "sequential", "save_strategy": "no"}
        settings |= {
            "per_device_train_batch_size": micro,
            "gradient_accumulation_steps": 4 // micro,
        }
        options |= {"global_batch_size": 4} if issubclass(kind, ElasticTrainer) else {}
        args = hf.arguments(f"{folder}/{name}", config, **settings)
        trainer = kind(model(), args=args, train_dataset=data, **options)
        trainer.train()
        return trainer.model.state_dict()

    experts = partial(hf.language_model, "mixtral", router_aux_loss_coef=0.5)
    sft = trl.SFTConfig, experts, hf.table(8, "text"), 2
    dpo = trl.DPOConfig, experts, hf.table(8, "prompt", "chosen", "rejected"), 2
    words = {"processing_class": hf.tokenizer()}
    same(weights("a", hf.Sft, *sft, **words), weights("b", trl.SFTTrainer, *sft, **words))
    same(
        weights("c", hf.Dpo, *dpo, ref_model=experts(), **words),
        weights("d", trl.DPOTrainer, *dpo, ref_model=experts(), **words),
    )
    # With equal samples, every micro-batch has the router's loss of the whole batch.
    sample = {"input_ids": torch.arange(6), "labels": torch.arange(6)}
    plain = hf.TrainingArguments, partial(experts, output_router_logits=True), [sample] * 8
    same(weights("e", ElasticTrainer, *plain, 1), weights("f", hf.transformers.Trainer, *plain, 4))


def trl_keeps_its_forward_after_a_round_in_mixed_precision(folder, url):
    trainer = hf.Sft(
        hf.language_model(),
        hf.arguments(folder, trl.SFTConfig, bf16=True, max_steps=1, eval_strategy="epoch"),
        None,
        hf.table(4, "text"),
        hf.table(2, "text"),
        hf.tokenizer(),
        global_batch_size=4,
        rendezvous=_rendezvous(url),
    )
    trainer.train()
    inside = next(each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(inside)


def the_rest_of_trl_is_refused(folder, url):
    from trl.experimental.gkd import GKDTrainer

    others = {name for name in dir(trl) if name.endswith("Trainer")}
    others -= {"SFTTrainer", "DPOTrainer", "RewardTrainer"}
    assert others >= {"GRPOTrainer", "KTOTrainer"}
    for kind in GKDTrainer, *(getattr(trl, name) for name in others):
        with pytest.raises(ConfigError, match=f"cannot work with TRL's {kind.__name__}"):
            type("Mine", (ElasticTrainer, kind), {})(global_batch_size=4)
    with pytest.raises(ConfigError, match="cannot work with TRL's BEMACallback"):
        ElasticTrainer(
            hf.language_model(),
            hf.arguments(folder),
            callbacks=[trl.BEMACallback()],
            global_batch_size=4,
        )
    elastic = {"rendezvous": _rendezvous(url, size=2)}
    _refused("'aot' in a job whose size", hf.dpo, folder, {"loss_type": ["aot"]}, **elastic)
    os.environ["ASYNCRDZV_AGENT_NNODES"] = "1:2"
    _refused("ORPOTrainer in a job whose size may change", hf.orpo, folder, per_device=2)
    precomputing = {"precompute_ref_log_probs": True}
    _refused("a dataset in memory", hf.dpo, folder, precomputing, with_lora=True)


def a_loss_that_depends_on_micro_batches_runs_at_one_size(folder, url):
    setup = partial(hf.orpo, per_device=2)
    with unittest.TestCase().assertLogs("asyncrdzv", logging.WARNING) as logs:
        crash_in(3, setup, folder)
    assert "the world size must stay the same" in logs.output[0]
    crash_in(3, setup, folder)
    path = Path(folder, "checkpoint-3/elastic_data.json")
    path.write_text(path.read_text().replace('"world_size": 1', '"world_size": 2'))
    _refused("was trained by 2 ranks", setup, folder)


def such_a_loss_runs_with_a_rendezvous_of_one_size_until_it_is_resized(folder, url):
    def at_step(step):
        if step == 1 and dist.get_rank() == 0:
            asyncio.run(Job(url, run_id="job").resize(min_nodes=1, max_nodes=1))

    def node(_):
        importlib.reload(asyncrdzv.transformers)
        with BlockingRendezvous(url, run_id="job", min_nodes=2) as rendezvous:
            assert rendezvous.node_range == (2, 2)
            with pytest.raises(ConfigError, match="keep the world size"):
                hf.orpo(folder, at_step, per_device=2, rendezvous=rendezvous)

    in_forks(2, node)


def fsdp_is_refused_where_it_would_go_wrong(folder, url):
    for setup in hf.fsdp, pl.fsdp:
        _refused(_OTHER_WAY, setup, folder, rendezvous=_rendezvous(url))

    class Partly(pl.Sharded):
        def configure_model(self):
            super().configure_model()
            self.forgotten = torch.nn.Linear(1, 1)

    def work():
        _refused("FSDP1", hf.fsdp, folder, config={"version": 1})
        _refused("tensor_parallel_size=2", pl.fit, folder, strategy=ModelParallelStrategy(1, 2))
        _refused("the unsharded parameter forgotten.weight", pl.fsdp, folder, kind=Partly)
        _refused("a URL as default_root_dir", pl.fsdp, "memory://runs")
        for callback in (
            callbacks.BackboneFinetuning(),
            callbacks.EMAWeightAveraging(),
            callbacks.OnExceptionCheckpoint(folder),
        ):
            _refused(type(callback).__name__, pl.fsdp, folder, more=[callback])

    on_ranks(1, work)


def each_callback_of_lightning_is_in_a_setup_or_refused(folder, url):
    refused = [
        callbacks.BatchSizeFinder(),
        callbacks.GradientAccumulationScheduler({0: 2}),
        callbacks.LearningRateFinder(),
        callbacks.ModelPruning("l1_unstructured"),
        callbacks.SpikeDetection(),
        callbacks.StochasticWeightAveraging(0.1),
    ]
    source = inspect.getsource(pl)
    shipped = [getattr(callbacks, name) for name in callbacks.__all__]
    used = [kind for kind in shipped if f"callbacks.{kind.__name__}" in source]
    covered = {base for kind in [*used, *map(type, refused)] for base in kind.__mro__}
    assert set(shipped) <= covered

    for callback in refused:
        text = f"cannot work with {type(callback).__name__}"
        _refused(text, pl.fit, folder, more=[callback])
        kind = type("Own", (pl.Module,), {"configure_callbacks": lambda _, own=callback: own})
        _refused(text, pl.fit, folder, kind)


def options_of_ddp_that_keep_state_on_a_rank_are_refused(folder, url):
    def work():
        for name, value in (
            ("ddp_comm_state", PowerSGDState(None)),
            ("ddp_comm_state", PostLocalSGDState(None, None, 1)),
            ("delay_all_reduce_named_params", []),
            ("mixed_precision", object()),
        ):
            _refused(name, pl.fit, folder, strategy=DDPStrategy(**{name: value}))
        strategy = DDPStrategy(process_group=dist.group.WORLD)
        _refused(_OTHER_WAY, pl.fit, folder, strategy=strategy, rendezvous=_rendezvous(url))

    on_ranks(1, work)
    _refused(_OTHER_WAY, pl.zero, folder, rendezvous=_rendezvous(url))


def state_that_a_restart_could_not_load_is_refused(folder, url):
    class Opaque(callbacks.Callback):
        def state_dict(self):
            return {"path": Path(folder)}

    def hugging_face(folder, _, **options):
        model, data = hf.language_model(), [{"input_ids": [1], "labels": [1]}]
        args = hf.arguments(folder)
        ElasticTrainer(model, args, None, data, global_batch_size=1, **options).train()

    _refused("state_dict of Opaque has a value", pl.fit, folder, more=[Opaque()])
    for setup in hugging_face, pl.fit:
        _refused("state_dict of extra_mine has", setup, folder, extra_state={"mine": Opaque()})
        _refused(r"\['mine'\], a int, needs", setup, folder, extra_state={"mine": 1})
        _refused("must be a dict", setup, folder, extra_state=[Opaque()])
        _refused("must be True or False", setup, folder, check_replicas="no")
