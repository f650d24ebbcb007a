"""A lane's own state as text, which a commit need not walk through, and the lane cannot change."""

import base64
import io
import pickle
import zlib
from typing import Any, NoReturn

from asyncrdzv.torch._tensors.tree import check_loadable, dumps, loads, map_leaves


class _PlainPickler(pickle.Pickler):
    """Writes only Python's own numbers, text and containers."""

    def reducer_override(self, value: object) -> NoReturn:
        raise pickle.PicklingError


class _PlainUnpickler(pickle.Unpickler):
    """Reads only those, so it runs no code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"a lane's saved state may not refer to {module}.{name}")


def dump(lane: Any) -> str:
    """Plain values avoid `torch.save`, which is slow for the tokens that a packing lane holds."""
    state = lane.state_dict()
    try:
        _PlainPickler(file := io.BytesIO(), protocol=4).dump(state)
        data = file.getvalue()
    except pickle.PicklingError:
        check_loadable(state, f"the state_dict of a lane, a {type(lane).__name__},")
        data = bytes(dumps(map_leaves(state, lambda leaf: leaf)))
    return base64.b64encode(zlib.compress(data, 1)).decode()


def load(lane: Any, text: str) -> None:
    data = zlib.decompress(base64.b64decode(text))
    is_plain = data.startswith(pickle.PROTO)  # `torch.save` writes a zip file.
    lane.load_state_dict(_PlainUnpickler(io.BytesIO(data)).load() if is_plain else loads(data))
