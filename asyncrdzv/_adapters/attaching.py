"""Puts a trainer's objects into the commits of a round."""

from typing import Any

from torch import nn

from asyncrdzv.torch import ElasticState


def attach(state: ElasticState, /, model: nn.Module, **others: Any) -> None:
    """As `state.attach`, but the model's `state_dict` may leave out layers, such as frozen ones.

    Both frameworks can load such a model from a checkpoint.
    """
    with model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear()):
        state.attach(model=model, **others)
