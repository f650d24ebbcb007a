"""Loads the weights of a checkpoint that has only `Trainer`'s own files."""

import copy
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from transformers import PreTrainedModel

from asyncrdzv._adapters.checksums import checksum
from asyncrdzv.transformers._state_file import fitting

log = logging.getLogger("asyncrdzv")

_ADAPTER = "adapter_model.safetensors"


def load_weights(folder: Path, model: Any, trainers_load: Callable[[], None]) -> None:
    """Use `trainers_load`, except where it is known to miss weights."""
    if any(folder.rglob(_ADAPTER)):
        return _load_adapter(folder, model, trainers_load)
    saved: dict[str, Any] = {}
    for path in folder.glob("model*.safetensors"):
        saved |= load_file(path)
    values = fitting(saved, model.state_dict())
    if len(values) == len(saved) or not isinstance(model, PreTrainedModel):
        return trainers_load()
    # Only `from_pretrained` converts the saved names and layouts to the live ones.
    kind: Any = type(model)
    converted, report = kind.from_pretrained(
        folder, config=copy.deepcopy(model.config), dtype=model.dtype, output_loading_info=True
    )
    for key, tensor in converted.state_dict().items():
        if key not in report["missing_keys"]:
            values[key] = tensor
    model.load_state_dict(values, strict=False)
    return None


def _load_adapter(folder: Path, model: Any, trainers_load: Callable[[], None]) -> None:
    def trained() -> dict[str, int]:
        return {key: checksum(each) for key, each in model.named_parameters() if each.requires_grad}

    before = trained()
    if isinstance(model, PreTrainedModel):  # After `add_adapter`, which `Trainer` does not know.
        from peft import set_peft_model_state_dict

        saved = load_file(folder / _ADAPTER)
        saved = {key.removeprefix("base_model.model."): each for key, each in saved.items()}
        set_peft_model_state_dict(model, saved, model.active_adapters()[0])
    else:
        trainers_load()
    if same := [key for key, value in trained().items() if before.get(key) == value]:
        log.warning(
            "%s has only the adapter, and loading it has not changed %d trainable parameters, such "
            "as %s; if those were trained, they start again",
            *(folder, len(same), same[0]),
        )
