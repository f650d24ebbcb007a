"""Which of `Trainer`'s own checkpoints to go on from."""

import json
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.trainer import OPTIMIZER_NAME, OPTIMIZER_NAME_BIN, TRAINER_STATE_NAME

from asyncrdzv import ConfigError
from asyncrdzv._adapters.ranks import gather

log = logging.getLogger("asyncrdzv")

#: In each checkpoint: the `ElasticLoader.settings` that its steps were taken with, and the
#: `world_size` if the loss depends on that.
DATA_NAME = "elastic_data.json"


def choose(output_dir: str, given: str | None) -> str | None:
    """The newest whole checkpoint, unless `given` is further. This is a collective."""
    folders = {
        int(number): folder
        for folder in Path(output_dir).glob("checkpoint-*")
        if (number := folder.name.removeprefix("checkpoint-")).isdecimal()
    }
    newest = 0
    for step in sorted(folders, reverse=True):
        if step_of(folders[step]) is not None:
            newest = step
            break
        log.warning("%s is not whole, so training cannot go on from it", folders[step])
    # A file server may show a folder's new entries late, but it finds them by name.
    newest = max(gather(newest))
    folder = Path(output_dir, f"checkpoint-{newest}")
    if newest and not all(gather(step_of(folder) is not None)):
        raise ConfigError(
            f"only some ranks see {folder}; output_dir must be on a file system that all share"
        )
    if not newest or (given and (step_of(Path(given)) or 0) > newest):
        return given
    return str(folder)


def step_of(folder: Path) -> int | None:
    """The step of a whole checkpoint. `Trainer` writes in place, so a kill can leave any part."""
    try:
        step: int = json.loads((folder / TRAINER_STATE_NAME).read_bytes())["global_step"]
        for weights in folder.rglob("*.safetensors"):
            safe_open(weights, "pt")
    except (OSError, ValueError, SafetensorError):
        return None
    # FSDP2 saves the optimizer under one of the other two names.
    optimizers = (OPTIMIZER_NAME, OPTIMIZER_NAME_BIN, "optimizer_0/.metadata")
    archives = [path for suffix in ("pt", "pth", "bin") for path in folder.glob(f"*.{suffix}")]
    has_optimizer = any((folder / name).exists() for name in optimizers)
    return step if has_optimizer and all(map(zipfile.is_zipfile, archives)) else None


def begin(folder: Path, settings: Mapping[str, int], fixed_size: int | None) -> None:
    """Prepare a checkpoint's folder. One that is written again is not whole in the meantime."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
    size = {"world_size": fixed_size} if fixed_size else {}
    (folder / DATA_NAME).write_text(json.dumps({**settings, **size}))


def check_data(folder: Path, settings: Mapping[str, int], fixed_size: int | None) -> None:
    try:
        saved = json.loads((folder / DATA_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        log.warning(
            "%s is not ElasticTrainer's, so the rest of its epoch has another order of samples, "
            "and its count of steps fits only if its batches had global_batch_size",
            folder,
        )
        return
    size = saved.pop("world_size", None)
    if fixed_size and size and size != fixed_size:
        raise ConfigError(
            f"{folder} was trained by {size} ranks, and its loss would be another with "
            f"{fixed_size}; go on with {size}, or with per_device_train_batch_size=1"
        )
    if saved != settings:
        raise ConfigError(
            f"{folder} was trained with the data settings {saved}, and this run has {settings}; "
            "use the same dataset, global_batch_size and seed, or another output_dir"
        )
