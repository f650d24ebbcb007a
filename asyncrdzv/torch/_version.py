"""Refuses a torch that is missing or too old, and warns of one newer than any that was tested."""

import warnings

OLDEST, NEWEST = (2, 9), (2, 16)
_RANGE = "torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"asyncrdzv.torch needs torch {OLDEST[0]}.{OLDEST[1]} or later ({error}); install it, or "
        "asyncrdzv's extra [torch]",
        name=error.name,
    ) from error

_found = tuple(map(int, torch.__version__.split(".")[:2]))
if _found < OLDEST:
    raise ImportError(
        f"asyncrdzv supports {_RANGE}, and this is {torch.__version__}; upgrade torch"
    )
if _found > NEWEST:
    warnings.warn(
        f"asyncrdzv supports {_RANGE}, and this is {torch.__version__}; that may well work, but "
        "it is untested",
        stacklevel=2,
    )
