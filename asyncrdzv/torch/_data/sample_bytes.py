"""The values in a sample as bytes, for checksums.

Saved states have those checksums, so the bytes of a sample must never change. They do not depend
on the process, or on the version of Python or of a library, as a pickle would.
"""

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch


def sample_bytes(value: Any) -> bytes:
    """An object of an unknown kind, such as a decoder, counts for nothing."""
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
    return value.tobytes() if hasattr(value, "tobytes") else b""  # Arrays and images
