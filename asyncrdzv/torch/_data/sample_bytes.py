"""The values in a sample as bytes, for checksums.

Saved states have those checksums, so the bytes of a sample must never change. They do not depend
on the process, or on the version of Python or of a library, as a pickle would.
"""

import ctypes
import dataclasses
import datetime
import functools
import struct
from collections.abc import Callable, Mapping, Sequence, Set
from contextvars import ContextVar
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

import torch

_in_an_object = ContextVar("in_an_object", default=False)


def sample_bytes(value: Any) -> bytes:
    kind: type = type(value)
    return _converter(kind)(value)


@functools.lru_cache(256)
def _converter(kind: type) -> Callable[[Any], bytes]:
    converters: list[tuple[Any, Callable[[Any], bytes]]] = [
        (str, lambda text: text.encode(errors="surrogatepass")),
        (bytes | bytearray, bytes),
        (int, b"%d".__mod__),
        (float, struct.Struct("<d").pack),
        (list | tuple, _sequence),
        (Mapping, _mapping),
        (Set, lambda values: b",".join(sorted(map(sample_bytes, values)))),
        (torch.Tensor, _tensor),
        (PurePath | datetime.date | Decimal | UUID, lambda value: sample_bytes(str(value))),
    ]
    return next((each for base, each in converters if issubclass(kind, base)), _other)


def _sequence(values: Sequence[Any]) -> bytes:
    if values and isinstance(values[0], int | float):  # Tokens and the like take one call.
        code = "q" if isinstance(values[0], int) else "d"
        try:
            return struct.pack(f"<{len(values)}{code}", *values)
        except (struct.error, TypeError):
            pass
    return b",".join(map(sample_bytes, values))


def _mapping(values: Mapping[Any, Any]) -> bytes:
    return b";".join([sample_bytes(values[key]) for key in sorted(values, key=str)])


def _tensor(tensor: torch.Tensor) -> bytes:
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.cpu().contiguous()
    address = tensor.data_ptr()
    return ctypes.string_at(address, tensor.nbytes) if address else b""


def _other(value: Any) -> bytes:
    if dataclasses.is_dataclass(value):
        return sample_bytes([getattr(value, each.name) for each in dataclasses.fields(value)])
    if getattr(getattr(value, "dtype", None), "hasobject", False):  # Its memory has addresses.
        return sample_bytes(value.tolist())
    if hasattr(value, "tobytes"):  # Arrays and images
        return bytes(value.tobytes())
    return b"" if value is None or _in_an_object.get() else _attributes(value)


def _attributes(value: Any) -> bytes:
    """An unknown object's public attributes. Other such objects in them count for nothing."""
    token = _in_an_object.set(True)
    try:
        names = (name for name in getattr(value, "__dict__", ()) if not name.startswith("_"))
        return _mapping({name: vars(value)[name] for name in names})
    finally:
        _in_an_object.reset(token)
