"""A job as seen from outside: its status, its events, and what an operator can do to it."""

from asyncrdzv._job.job import Job, list_jobs
from asyncrdzv._job.status import Event, Status

__all__ = ["Event", "Job", "Status", "list_jobs"]
