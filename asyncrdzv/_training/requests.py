"""What rank 0 does at a commit about the requests of `Job.assign` and `Job.checkpoint`.

An assignment takes two commits. After the first one's vote every rank gets it. Each sets the values
as the second begins, and notes the request's id in the state. So values and note are saved, sent
and rolled back together, and whoever is rank 0 can tell from the state alone whether to deliver a
request again. It answers only once all ranks hold that commit.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from asyncrdzv._protocol.steering import Answer, Request

_NOWHERE_TO_SAVE = "it has nowhere to save; give run_elastic a checkpoint_dir"


class RequestPlan(NamedTuple):
    """The ids of the requests that this commit deals with."""

    refusals: Mapping[str, Answer]
    #: The assignment to deliver. One at a time, so that training sees each.
    deliver: str | None
    #: The assignments that are in this commit.
    confirm: list[str]
    checkpoints: list[str]


def plan_requests(
    requests: Mapping[str, Request],
    applied: Collection[str],
    assignable: Collection[str],
    can_save: bool,
) -> RequestPlan:
    """`requests` are those still to deal with, oldest first, and `applied` the state's notes."""
    refusals, confirm, deliverable, checkpoints = {}, [], list[str](), list[str]()
    for id, request in requests.items():
        if id in applied:
            confirm.append(id)
        elif why := _objection(request, assignable, can_save):
            refusals[id] = Answer("invalid", why)
        else:
            (deliverable if request.kind == "assign" else checkpoints).append(id)
    return RequestPlan(refusals, next(iter(deliverable), None), confirm, checkpoints)


def _objection(request: Request, assignable: Collection[str], can_save: bool) -> str:
    if request.kind == "checkpoint":
        return "" if can_save else _NOWHERE_TO_SAVE
    if request.kind != "assign":
        return "its asyncrdzv is too old for that"
    if not (unknown := [name for name in request.values if name not in assignable]):
        return ""
    if not assignable:
        return "its state has no plain value that may be assigned"
    return f"its state has no plain value {unknown[0]!r}; it has {', '.join(sorted(assignable))}"
