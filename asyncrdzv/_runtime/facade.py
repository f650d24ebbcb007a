"""How a public object and the private one that does its work belong together."""

from typing import Any, Generic, Self, TypeVar

H = TypeVar("H")
F = TypeVar("F", bound="Facade[Any]")


class Facade(Generic[H]):
    """A public class: it checks its caller's arguments, and passes the work to its handle.

    A class and its blocking twin have the same kind of handle. Adapters work with handles too, so
    they need no public name that users would then depend on. The special methods here are for
    `handle_of` and `facade_over`, as `__fspath__` is for `os.fspath`.
    """

    _handle: H

    def __handle__(self) -> H:
        return self._handle

    @classmethod
    def __over__(cls, handle: H) -> Self:
        facade = cls.__new__(cls)
        cls._adopt(facade, handle)
        return facade

    def _adopt(self, handle: H) -> None:
        self._handle = handle


def handle_of(facade: Facade[H]) -> H:
    """The private object behind a public one."""
    return facade.__handle__()


def facade_over(kind: type[F], handle: Any) -> F:
    """A public object for a handle that exists already."""
    return kind.__over__(handle)
