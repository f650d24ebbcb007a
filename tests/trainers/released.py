"""Goes on from checkpoints that the latest release has written, which have no checksums."""

import importlib
import logging
import sys
import unittest
from functools import partial
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint

from tests.trainers import hugging_face_setups as hf
from tests.trainers import lightning_setups as pl
from tests.trainers import texts
from tests.trainers.stages import BATCH, SAMPLES, calm, crash_in, in_forks, same
from tests.trainers.with_lightning import QUIET


def hugging_face(make, folder, at_step):
    trainer = importlib.import_module("asyncrdzv.transformers").ElasticTrainer(
        make(),
        hf.arguments(folder, max_steps=5),
        texts.collate,
        texts.texts(SAMPLES),
        callbacks=[hf.Hooks(at_step)],
        global_batch_size=BATCH,
    )
    return hf.finish(trainer)["weights"]


def lightning(folder, at_step):
    module, every = pl.Module(at_step), ModelCheckpoint(every_n_train_steps=3)
    trainer = importlib.import_module("asyncrdzv.lightning").ElasticTrainer(
        global_batch_size=BATCH, default_root_dir=folder, max_steps=5, callbacks=[every], **QUIET
    )
    trainer.fit(module, pl.loader(SAMPLES))
    return module.state_dict()


SETUPS = {
    "experts": partial(hugging_face, partial(hf.language_model, "mixtral")),
    "adapter": partial(hugging_face, hf.model_with_an_added_adapter),
    "lightning": lightning,
    "layer": partial(hugging_face, hf.model_with_lora_and_a_layer),
}


def main(folder, release):
    def with_the_release(_):
        for name in [name for name in sys.modules if name.partition(".")[0] == "asyncrdzv"]:
            del sys.modules[name]
        sys.path.insert(0, release)
        for name, setup in SETUPS.items():
            crash_in(4, setup, f"{folder}/{name}")
        assert sys.modules["asyncrdzv"].__file__.startswith(release)

    in_forks(1, with_the_release)
    assert not list(Path(folder).rglob("elastic_state.pt"))
    for name in "experts", "adapter", "lightning":
        steps = []
        result = SETUPS[name](f"{folder}/{name}", steps.append)
        assert set(steps) == {3, 4}
        same(result, SETUPS[name](f"{folder}/undisturbed-{name}", calm))
    with unittest.TestCase().assertLogs("asyncrdzv", logging.WARNING) as logs:
        SETUPS["layer"](f"{folder}/layer", calm)  # That release did not save this layer.
    assert any("norm.weight; if those were trained" in line for line in logs.output)
