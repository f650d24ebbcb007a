"""Which of `Trainer`'s own checkpoints to go on from."""

import json
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME

from asyncrdzv import ConfigError

log = logging.getLogger("asyncrdzv")

#: In each checkpoint: the `ElasticLoader.settings` that its steps were taken with.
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
    newest = max(_of_all_ranks(newest))
    folder = Path(output_dir, f"checkpoint-{newest}")
    if newest and not all(_of_all_ranks(step_of(folder) is not None)):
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
    archives = [folder / OPTIMIZER_NAME, *folder.glob("*.pt"), *folder.glob("*.pth")]
    return step if all(map(zipfile.is_zipfile, archives)) else None


def note_data(folder: Path, settings: Mapping[str, int]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / DATA_NAME).write_text(json.dumps(settings))


def check_data(folder: Path, settings: Mapping[str, int]) -> None:
    try:
        saved = json.loads((folder / DATA_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        log.warning(
            "%s is not ElasticTrainer's, so the rest of its epoch has another order of samples, "
            "and its count of steps fits only if its batches had global_batch_size",
            folder,
        )
        return
    if saved != settings:
        raise ConfigError(
            f"{folder} was trained with the data settings {saved}, and this run has {settings}; "
            "use the same dataset, global_batch_size and seed, or another output_dir"
        )


def _of_all_ranks(value: int) -> list[int]:
    if not dist.is_initialized():
        return [value]
    on_cpu = "gloo" in dist.get_backend_config()
    device = "cpu" if on_cpu else torch.accelerator.current_accelerator()
    values = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=device)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return values.tolist()
