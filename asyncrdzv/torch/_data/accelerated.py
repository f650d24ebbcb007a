"""An `ElasticSampler` in a loader that has been through Accelerate's `prepare`.

That deals the batches out to the ranks, which the sampler has done already.
"""

import inspect
import sys
from typing import Any

from asyncrdzv.errors import ConfigError

_MODULE = "accelerate.data_loader"


def undo_split(loader: Any, epoch: int) -> object:
    """Let a prepared loader pass on every batch. Returns the sampler of any loader's batches."""
    source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if not (accelerate := sys.modules.get(_MODULE)):
        return source
    if isinstance(loader, accelerate.DataLoaderDispatcher):
        raise ConfigError("ElasticSampler gives each rank its batch; remove dispatch_batches=True")
    if isinstance(loader, accelerate.DataLoaderShard):
        loader.iteration = epoch  # It would set the sampler's epoch by a count of its own.
    if isinstance(source, accelerate.BatchSamplerShard):
        source.num_processes, source.process_index = 1, 0
        source.batch_size, source.split_batches = None, False
        return source.batch_sampler
    return source


def refuse_split() -> None:
    """Raise if it is a prepared loader that asks the calling sampler for its batches."""
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    if caller and caller.f_globals.get("__name__") == _MODULE:
        raise ConfigError(
            "accelerator.prepare(loader) would split ElasticSampler's batches a second time, and "
            "skip most samples; loop over sampler.track(loader), not over the loader itself"
        )
