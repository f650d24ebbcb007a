"""What one process can show. Each function gets a folder and etcd's URL."""

import logging
import os
import signal
import unittest
from functools import partial

import lightning
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
)
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from transformers import (
    EarlyStoppingCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
)

import asyncrdzv.lightning
import asyncrdzv.transformers
from asyncrdzv import BlockingRendezvous, ConfigError, Job
from asyncrdzv._runtime import bridge
from asyncrdzv.torch import ElasticSampler
from tests.trainers import hugging_face, texts, with_lightning
from tests.trainers.settings import BATCH, SEED

_same = partial(torch.testing.assert_close, atol=1e-5, rtol=0)


class _Stream(IterableDataset):
    def __iter__(self):
        return iter(texts.texts())


def _hugging_face(folder, settings=(), kind=asyncrdzv.transformers.ElasticTrainer, **options):
    defaults = {
        "model": texts.gpt(),
        "args": hugging_face.arguments(folder, **dict(settings)),
        "data_collator": texts.collate,
        "train_dataset": texts.texts(),
        "eval_dataset": texts.texts(2),
    }
    if not issubclass(kind, hugging_face.OwnTrainer):
        defaults["global_batch_size"] = BATCH
    return kind(**defaults | options)


def _lightning(folder, **options):
    lightning.seed_everything(SEED)
    defaults = {"global_batch_size": BATCH, "default_root_dir": folder, "max_epochs": 2}
    return asyncrdzv.lightning.ElasticTrainer(**with_lightning.QUIET | defaults | options)


def _fit(trainer, data=None, **options):
    module = with_lightning.Module()
    data = with_lightning.loader(batch_size=3, shuffle=True) if data is None else data
    trainer.fit(module, data, with_lightning.loader(2), **options)
    return module


def a_loss_that_ignores_the_count_of_tokens_keeps_its_scale(folder, url):
    def collate(samples):
        batch = texts.collate(samples)
        return batch | {"labels": batch["input_ids"][:, 0] % 2}

    def weights(name, **options):
        settings = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 4, "learning_rate": 0.1}
        model = texts.gpt(classifier=True)
        _hugging_face(name, settings, model=model, data_collator=collate, **options).train()
        return model.state_dict()

    _same(weights(f"{folder}/ours"), weights(f"{folder}/own", kind=hugging_face.OwnTrainer))


def a_mean_over_tokens_needs_count_items_also_in_a_subclass(folder, url):
    class MeanOverTokens:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs)

        def training_step(self, model, inputs, num_items_in_batch=None):
            assert len(inputs["labels"])
            return super().training_step(model, inputs, num_items_in_batch)

    class Ours(MeanOverTokens, asyncrdzv.transformers.ElasticTrainer, Seq2SeqTrainer):
        pass

    class Own(MeanOverTokens, hugging_face.OwnTrainer):
        pass

    def weights(name, kind, **options):
        args = hugging_face.arguments(f"{folder}/{name}", Seq2SeqTrainingArguments, max_steps=4)
        trainer = _hugging_face(folder, kind=kind, args=args, **options)
        trainer.train()
        return trainer.model.state_dict()

    with unittest.TestCase().assertLogs("asyncrdzv", logging.WARNING) as logs:
        weights("warned", Ours)
    assert "count_items" in logs.output[0]
    _same(weights("ours", Ours, count_items=with_lightning.tokens), weights("own", Own))


def a_sigterm_in_the_last_step_saves_even_with_no_other_checkpoints(folder, url):
    def preempt(*_, **__):
        signal.raise_signal(signal.SIGTERM)

    class Preempt(TrainerCallback):
        on_step_end = preempt

    settings = {"max_steps": 1, "save_strategy": "no"}
    options = {"max_steps": 1, "enable_checkpointing": False}
    options["callbacks"] = [LambdaCallback(on_train_batch_end=preempt)]
    for train, saved in (
        (_hugging_face(folder, settings, callbacks=[Preempt()]).train, "output/checkpoint-1"),
        (lambda: _fit(_lightning(folder, **options)), "elastic/step-1.ckpt"),
    ):
        with pytest.raises(SystemExit) as stop:
            train()
        assert stop.value.code == 143
        assert os.path.exists(f"{folder}/{saved}")


def hugging_face_takes_no_step_after_the_last_or_after_an_early_stop(folder, url):
    class Steps(TrainerCallback):
        count = 0

        def on_step_end(self, *_, **__):
            self.count += 1

    for name, settings, stop, last in (
        ("a", {"max_steps": 4}, 9, 4),
        ("b", {"save_steps": 5}, 1, 10),
    ):
        for expected in last, 0:
            callbacks = [steps := Steps(), EarlyStoppingCallback(stop, 100)]
            trainer = _hugging_face(f"{folder}/{name}", settings, callbacks=callbacks)
            assert (trainer.train(True).global_step, steps.count) == (last, expected)


def hugging_face_starts_from_a_given_checkpoint_and_loads_the_best(folder, url):
    settings = {
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "bf16": True,
        "use_cpu": True,
    }
    (first := _hugging_face(f"{folder}/a", settings)).train()
    rendezvous = BlockingRendezvous(url, run_id="job", min_nodes=1)
    second = _hugging_face(f"{folder}/b", settings, rendezvous=rendezvous, hang_timeout=60)
    second.train(f"{folder}/a/output/checkpoint-5")
    assert sorted(os.listdir(f"{folder}/b/output")) == ["checkpoint-10", "checkpoint-15"]
    assert second.state.best_global_step == first.state.best_global_step
    _same(second.model.state_dict(), first.model.state_dict())


def hugging_face_refuses_by_name(folder, url):
    for settings in (
        {"auto_find_batch_size": True},
        {"ignore_data_skip": True},
        {"save_only_model": True},
        {"enable_jit_checkpoint": True},
        {"train_sampling_strategy": "group_by_length"},
    ):
        with pytest.raises(ConfigError, match=f"cannot work with {next(iter(settings))}"):
            _hugging_face(folder, settings)
    args = hugging_face.arguments(folder)
    args.deepspeed = "zero.json"  # It cannot be set up on this machine.
    with pytest.raises(ConfigError, match="cannot work with DeepSpeed"):
        _hugging_face(folder, args=args)
    with pytest.raises(ConfigError, match="without a length and indices, such as this _Stream"):
        _hugging_face(folder, train_dataset=_Stream())
    for method in "get_train_dataloader", "_get_train_sampler":
        kind = type("Mine", (asyncrdzv.transformers.ElasticTrainer,), {method: None})
        with pytest.raises(ConfigError, match=f"cannot work with Mine.{method}"):
            _hugging_face(folder, kind=kind)
    with pytest.raises(ConfigError, match="global_batch_size must be a whole number"):
        _hugging_face(folder, global_batch_size="8")

    _hugging_face(folder, {"max_steps": 1}).train()
    with pytest.raises(ConfigError, match="use the same dataset, global_batch_size and seed"):
        _hugging_face(folder, global_batch_size=4).train()


def lightning_refuses_by_name(folder, url):
    for strategy in "deepspeed_stage_2", "fsdp", "ddp_spawn", DDPStrategy(start_method="spawn"):
        with pytest.raises(ConfigError, match="cannot work with strategy="):
            _lightning(folder, strategy=strategy)
    for name, data in {
        "_Stream": DataLoader(_Stream()),
        "WeightedRandomSampler": with_lightning.loader(sampler=WeightedRandomSampler([1], 9)),
        "SameBatches": with_lightning.loader(batch_sampler=texts.SameBatches()),
        "a list": [with_lightning.loader()] * 2,
    }.items():
        with pytest.raises(ConfigError, match=f"cannot work with .*{name}"):
            _fit(_lightning(folder), data)
    with pytest.raises(ConfigError, match="cannot work with GradientAccumulationScheduler"):
        _fit(_lightning(folder, callbacks=[GradientAccumulationScheduler({0: 2})]))
    module = with_lightning.Module()
    module.automatic_optimization = False
    with pytest.raises(ConfigError, match="cannot work with automatic_optimization=False"):
        _lightning(folder).fit(module)

    with unittest.TestCase().assertLogs("asyncrdzv", logging.WARNING) as logs:
        _fit(_lightning(folder, max_epochs=1))
    assert "count_items" in logs.output[0]
    with pytest.raises(ConfigError, match="use the same dataset, global_batch_size and seed"):
        _fit(_lightning(folder, global_batch_size=4))


def lightning_starts_from_a_checkpoint_of_its_own_in_the_middle_of_an_epoch(folder, url):
    every = ModelCheckpoint(f"{folder}/all", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = _fit(_lightning(f"{folder}/a", callbacks=[every], max_epochs=1))
    rendezvous = BlockingRendezvous(url, run_id="job", min_nodes=1)
    strategy = DDPStrategy(find_unused_parameters=True)
    trainer = _lightning(f"{folder}/b", max_epochs=1, rendezvous=rendezvous, strategy=strategy)
    resumed = _fit(trainer, ckpt_path=f"{folder}/all/step=2.ckpt", weights_only=False)
    _same(resumed.state_dict(), whole.state_dict())


def lightning_takes_no_step_after_an_early_stop(folder, url):
    for _ in range(2):
        stopper = EarlyStopping("score", min_delta=100, patience=1)
        _fit(trainer := _lightning(folder, max_epochs=9, callbacks=[stopper]))
        assert trainer.global_step == 10
    assert os.path.exists(trainer.checkpoint_callback.best_model_path)


def a_node_that_comes_too_late_does_not_run_the_rest_of_the_script(folder, url):
    with BlockingRendezvous(url, run_id="job", min_nodes=1) as first:
        first.join()
        bridge.block(Job(url, "job").finish(linger=60))
    late = partial(BlockingRendezvous, url, run_id="job", min_nodes=1)
    for train in (
        lambda: _hugging_face(folder, rendezvous=late()).train(),
        lambda: _fit(_lightning(folder, rendezvous=late())),
    ):
        with pytest.raises(SystemExit) as stop:
            train()
        assert stop.value.code == 0


def a_prepared_loader_that_is_not_tracked_says_what_to_do(folder, url):
    sampler = ElasticSampler(range(20), 4)
    prepared = prepare_data_loader(DataLoader(range(20), batch_sampler=sampler), None, 2, 1)
    with pytest.raises(ConfigError, match=r"loop over sampler\.track\(loader\)"):
        next(iter(prepared))
    loader = DataLoader(range(20), batch_sampler=sampler)
    dispatching = prepare_data_loader(loader, "cpu", put_on_device=True, dispatch_batches=True)
    with pytest.raises(ConfigError, match="remove dispatch_batches=True"):
        next(sampler.track(dispatching))
    assert [batch.tolist() for batch in sampler.track(prepared)] == list(
        ElasticSampler(range(20), 4)
    )
