"""A job as seen from outside: its status, its events, and what an operator can do to it."""

from asyncrdzv._job.history import History, PastRound
from asyncrdzv._job.job import Job, list_jobs
from asyncrdzv._job.status import Event, Status
from asyncrdzv._protocol.history import Ending, FailedCheck
from asyncrdzv._protocol.steering import Report

__all__ = [
    "Ending",
    "Event",
    "FailedCheck",
    "History",
    "Job",
    "PastRound",
    "Report",
    "Status",
    "list_jobs",
]
