"""A rank's own random numbers: the global generators of torch, Python and numpy."""

import hashlib
import random
import sys
import zlib
from typing import Any, Self

import torch
from attrs import frozen

from asyncrdzv.torch._checksum import block_checksum


@frozen(eq=False)
class RandomState:
    """Where this process's generators stood at one moment. `None` for one that was not in use."""

    cpu: torch.Tensor
    cuda: torch.Tensor | None
    python: tuple[Any, ...]
    numpy: tuple[Any, ...] | None

    @classmethod
    def capture(cls) -> Self:
        numpy = _numpy_random()
        return cls(
            torch.get_rng_state(),
            torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
            random.getstate(),
            numpy.get_state() if numpy else None,
        )

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.cuda is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(self.cuda)
        random.setstate(self.python)
        if self.numpy and (numpy := _numpy_random()):
            numpy.set_state(self.numpy)

    def drawn_since(self, before: "RandomState") -> int:
        """A checksum of the generators that have moved, or 0 if none has."""
        pairs = zip(self._as_bytes(), before._as_bytes(), strict=True)  # noqa: SLF001
        moved = [now for now, then in pairs if now != then]
        return zlib.crc32(b"".join(moved)) + 1 if moved else 0

    def _as_bytes(self) -> list[bytes]:
        torchs = [b"" if t is None else b"%d" % block_checksum(t) for t in (self.cpu, self.cuda)]
        numpy = self.numpy[1].tobytes() + b"%d" % self.numpy[2] if self.numpy else b""
        return [*torchs, b"%d" % hash(self.python[1]), numpy]

    def dump(self) -> dict[str, Any]:
        """For JSON."""
        numpy = self.numpy and [self.numpy[0], [*map(int, self.numpy[1])], *self.numpy[2:]]
        cuda = None if self.cuda is None else _hex(self.cuda)
        return {"cpu": _hex(self.cpu), "cuda": cuda, "python": self.python, "numpy": numpy}

    @classmethod
    def load(cls, fields: Any) -> Self:
        version, words, gauss = fields["python"]
        return cls(
            _from_hex(fields["cpu"]),
            _from_hex(fields["cuda"]) if fields["cuda"] else None,
            (version, tuple(words), gauss),
            tuple(fields["numpy"]) if fields["numpy"] else None,
        )


def reseed(*unique: int) -> None:
    """Move to streams that follow from the user's seed and from `unique`."""
    digest = hashlib.sha256(f"{torch.initial_seed()}/{unique}".encode()).digest()
    torch.manual_seed(int.from_bytes(digest[:8]))
    random.seed(digest)
    if numpy := _numpy_random():
        numpy.seed(list(digest))


def _numpy_random() -> Any:
    """`numpy.random`, if the program has numpy and uses its default kind of generator."""
    module = getattr(sys.modules.get("numpy"), "random", None)
    generator = getattr(module, "get_bit_generator", None)
    return None if generator and type(generator()).__name__ != "MT19937" else module


def _hex(state: torch.Tensor) -> str:
    return bytes(state.tolist()).hex()


def _from_hex(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
