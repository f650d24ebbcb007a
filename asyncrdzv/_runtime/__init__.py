"""The background event loop, the bridge to it, and the owners of the tasks that run there."""

from asyncrdzv._runtime.background import blocking, bridge
from asyncrdzv._runtime.facade import Facade, facade_over, handle_of
from asyncrdzv._runtime.logs import log
from asyncrdzv._runtime.tasks import Task, Tasks, Work

__all__ = [
    "Facade",
    "Task",
    "Tasks",
    "Work",
    "blocking",
    "bridge",
    "facade_over",
    "handle_of",
    "log",
]
