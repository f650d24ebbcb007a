"""The entry point of `torchrun --rdzv-backend asyncrdzv`.

Every torchrun loads this module, whatever its backend, and while torch's rendezvous package is
half imported. So it imports nothing until the backend is chosen.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.elastic.rendezvous import (
        RendezvousHandler,
        RendezvousHandlerCreator,
        RendezvousParameters,
    )


def entry_point() -> RendezvousHandlerCreator:
    return _create_handler


def _create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    from asyncrdzv.torch._torchrun.handler import Handler

    return Handler(parameters)
