"""Training's side of reports, `Job.assign`, `Job.checkpoint` and `Job.resize`."""

import contextlib
import numbers
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from attrs import evolve

from asyncrdzv._protocol.steering import MAX_REPORT_BYTES, Answer, Report, check_size
from asyncrdzv._rendezvous import NodeHandle, RoundHandle
from asyncrdzv._rendezvous.steering import ReportWriter, RequestInbox
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._training.requests import RequestPlan, plan_requests
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._checkpoint.calls import NotSavedError
from asyncrdzv.torch._checkpoint.writer import CheckpointWriter
from asyncrdzv.torch._state.details import has_state
from asyncrdzv.torch._state.registry import StateRegistry
from asyncrdzv.torch._tensors.tree import leaves

#: How long the end of training waits for etcd to take the last reports, and the last answers.
_FLUSH_SECONDS = 2.0
_LOOK_SECONDS = 0.2
_NO_REQUESTS = RequestPlan({}, None, [], [])


class Saving(NamedTuple):
    """How requests have a commit saved: in the job's folder, and by `on_checkpoint`."""

    save: bool
    call_hook: bool


def reported_numbers(values: Mapping[str, Any], *, read: bool) -> dict[str, float]:
    """Check the arguments of `state.report`. Without `read`, no tensor's device is waited for."""
    found: dict[str, float] = {}
    for name, value in values.items():
        number = value
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            number = value.item() if read else 0
        if not isinstance(number, numbers.Real):
            raise ConfigError(
                f"report takes numbers and tensors of one element, and {name!r} is a "
                f"{type(number).__name__}"
            )
        found[name] = int(number) if isinstance(number, numbers.Integral) else float(number)
    check_size("the numbers of one report", found, MAX_REPORT_BYTES)
    return found


class Steering:
    """One rank's part. A commit calls `begin_commit`, and with news `exchange` and `end_commit`.

    Only rank 0 talks to etcd, and never waits for it. A commit with no news costs no collective.
    """

    def __init__(
        self,
        node: NodeHandle,
        registry: StateRegistry,
        writer: CheckpointWriter | None,
        on_checkpoint: Callable[[], object] | None,
        assignable: Collection[str] | None,
        timeout: float,
    ) -> None:
        self._registry, self._writer, self._timeout = registry, writer, timeout
        self._on_checkpoint, self._assignable = on_checkpoint, assignable
        self._reports, self._inbox = ReportWriter(node.job), RequestInbox(node.job)
        self._exit_intent = node.exit_intent
        self._closed = threading.Event()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """The block in which the node is in the job, and tells operators that it takes requests."""
        self._exit_intent.takes_requests = True
        try:
            yield
        finally:
            self._exit_intent.takes_requests = False
            self._closed.set()
            self._inbox.flush(_FLUSH_SECONDS)

    @contextlib.contextmanager
    def training(self, round: RoundHandle) -> Iterator[None]:
        """The block in which one round trains."""
        self._round, self._exit_intent.has_trained = round, True
        #: The job's, as the ranks have last agreed on them, and the revision of that resize.
        self.settings, self._resized_at = round.settings, 0
        #: For the next commit: a request's id, its values, and the earlier notes to keep.
        self._delivered: tuple[str, dict[str, Any], list[str]] | None = None
        #: The requests whose answers are on their way.
        self._in_hand: set[str] = set()
        self._inbox.unanswered = {}
        with contextlib.ExitStack() as stack:
            if round.rank:
                self._reports.discard()
            else:
                stack.enter_context(round.accompanied_by(lambda: self._reports.write_during(round)))
                stack.enter_context(round.accompanied_by(self._inbox.follow))
            yield

    def report(self, values: Mapping[str, Any]) -> None:
        found = reported_numbers(values, read=self._round.rank == 0)
        if found and self._round.rank == 0:
            self._reports.add(Report(self._registry.commits, found))

    def flush_reports(self) -> None:
        self._reports.flush(_FLUSH_SECONDS)

    def begin_commit(self) -> bool:
        """Set the values that the last commit has delivered, and say whether this rank has news.

        Call it after reading the round's state, so that it knows of a resize that has changed that.
        """
        if self._delivered:
            registry, (id, values, kept) = self._registry, self._delivered
            registry.attributes.update(values)
            registry.assigned = {each: registry.assigned[each] for each in kept}
            registry.assigned[id] = registry.commits + 1
            self._delivered = None
        self._plan, self._requests = _NO_REQUESTS, self._inbox.unanswered
        if (
            self._requests and self._registry.commits
        ):  # A trainer cannot save before its first step.
            self._plan = self._plan_requests()
        resize, plan = self._round.latest_resize(), self._plan
        is_resized = resize is not None and resize[0] > self._resized_at
        return bool(is_resized or plan.deliver or plan.confirm or plan.checkpoints)

    def exchange(self, group: Collectives) -> Saving:
        """Share the news, once the commit is published. That also shows that all ranks hold it."""
        plan, applied = self._plan, self._registry.assigned
        kept = [id for id in applied if id in self._requests]
        delivery = plan.deliver and (plan.deliver, self._requests[plan.deliver].values, kept)
        calls_hook = bool(plan.checkpoints and self._on_checkpoint)
        saves = bool(self._writer and (plan.confirm or (plan.checkpoints and not calls_hook)))
        news = group.gather([self._round.latest_resize() or [0], delivery, saves, calls_hook])
        revision, *range = max(resize for resize, *_ in news)
        if revision > self._resized_at:
            self._resized_at = revision
            self.settings = evolve(self.settings, min_nodes=range[0], max_nodes=range[1])
        _, self._delivered, saves, calls_hook = news[0]
        return Saving(saves, calls_hook)

    def end_commit(self, saving: Saving) -> None:
        """Answer the requests that this commit has carried out, once its checkpoint is there."""
        plan, applied = self._plan, self._registry.assigned
        confirmed = {id: Answer("done", commit=applied[id]) for id in plan.confirm}
        self._in_hand.update(plan.confirm, plan.checkpoints)
        checkpoints = [] if self._on_checkpoint else plan.checkpoints
        if self._writer and (confirmed or checkpoints):
            arguments = self._registry.commits, confirmed, checkpoints
            threading.Thread(target=self._answer_once_saved, args=arguments, daemon=True).start()
        else:
            self._answer(confirmed)
        if saving.call_hook:
            self._call_hook(plan.checkpoints)

    def finish(self) -> None:
        """Answer what is left, now that `train` has returned everywhere and the state is saved."""
        answers = {}
        for id, request in self._inbox.unanswered.items():
            if id in self._registry.assigned:
                answers[id] = Answer("done", commit=self._registry.assigned[id])
            elif request.kind == "checkpoint" and (path := self._saved(self._registry.commits)):
                answers[id] = Answer("done", path)
            else:
                answers[id] = Answer("finished", "its training has ended")
        self._answer(answers)

    def _plan_requests(self) -> RequestPlan:
        self._in_hand &= self._requests.keys()
        if not (requests := {k: v for k, v in self._requests.items() if k not in self._in_hand}):
            return _NO_REQUESTS
        assignable = [
            name
            for name, value in self._registry.values.items()
            if (self._assignable is None or name in self._assignable) and _is_plain(value)
        ]
        can_save = bool(self._writer or self._on_checkpoint)
        plan = plan_requests(requests, self._registry.assigned, assignable, can_save)
        self._in_hand.update(plan.refusals)
        self._answer(plan.refusals)
        return plan

    def _call_hook(self, ids: list[str]) -> None:
        """A failure is answered too, or each new round would run into it again."""
        assert self._on_checkpoint
        try:
            path = self._on_checkpoint()
        except NotSavedError as error:
            return self._answer(dict.fromkeys(ids, Answer("failed", f"saving failed: {error}")))
        except Exception as error:
            text = self._round.job.without_passwords(f"saving raised {error!r}")
            self._answer(dict.fromkeys(ids, Answer("failed", text)))
            raise
        answer = Answer("invalid", "it has nowhere to save")
        if isinstance(path, str | os.PathLike):
            answer = Answer(
                "done", path if "://" in (path := os.fspath(path)) else os.path.abspath(path)
            )
        return self._answer(dict.fromkeys(ids, answer))

    def _answer_once_saved(
        self, commit: int, confirmed: dict[str, Answer], checkpoints: list[str]
    ) -> None:
        """Other ranks may still be writing their shards when this rank's writer is done."""
        assert self._writer
        self._writer.wait()
        patience = Deadline(self._timeout)
        while not ((path := self._saved(commit)) or patience.passed or self._writer.failure):
            if self._closed.wait(_LOOK_SECONDS):
                return
            if self._writer.others_busy:
                patience = Deadline(self._timeout)
        why = (
            self._writer.failure or "its other ranks have not written their shards; see their logs"
        )
        answer = Answer("done", path) if path else Answer("failed", f"saving failed: {why}")
        self._answer(confirmed | dict.fromkeys(checkpoints, answer))

    def _saved(self, commit: int) -> str:
        """The path of the oldest checkpoint that includes `commit`, or nothing."""
        with contextlib.suppress(OSError):
            return self._writer.folder.holding(commit) if self._writer else ""
        return ""

    def _answer(self, answers: Mapping[str, Answer]) -> None:
        for id, answer in answers.items():
            self._inbox.answer(id, answer)


def _is_plain(value: object) -> bool:
    """Others may hold a tensor of the state's, and would not see its replacement."""
    return not has_state(value) and not any(isinstance(x, torch.Tensor) for _, x in leaves(value))
