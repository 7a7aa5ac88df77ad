"""Takes requests through the model, one forward pass at a time."""

import contextlib
import operator
from collections.abc import Callable, Iterable

from transformers.generation.continuous_batching.requests import (
    GenerationOutput,
    RequestState,
    RequestStatus,
)

import attnd
from attnd.transformers._batching.packed import PackedModel, Piece
from attnd.transformers._batching.sampler import Sampler
from attnd.transformers._batching.scheduler import Request, Scheduler

_Pass = list[tuple[Request, int]]
_SERVER_FAILURES = (
    attnd.Aborted,
    attnd.CacheLost,
    attnd.DeadlineExceeded,
    attnd.ResourceExhausted,
    attnd.Unavailable,
)


class Engine:
    """It knows every request's tokens, so it computes again what a server has lost."""

    def __init__(
        self,
        model: PackedModel,
        scheduler: Scheduler,
        sampler: Sampler,
        deliver: Callable[[list[GenerationOutput]], None],
    ) -> None:
        self._model, self._sampler, self._deliver = model, sampler, deliver
        self.scheduler = self.cache = scheduler  # As transformers' batch processor names them.
        self._is_recovering = False

    @property
    def requests(self) -> list[Request]:
        return [*self.scheduler.active_requests.values(), *self.scheduler.waiting_requests.values()]

    def add(self, state: RequestState) -> None:
        children = [f"{state.request_id}__child#{i}" for i in range(state.num_children)]
        state.num_children = 0
        for each in (state, *map(state.fork, children)):
            request = Request(each, list(each.initial_tokens))
            try:
                self._check(request)
            except (TypeError, ValueError) as error:
                self._report(each, error)
            else:
                self.scheduler.waiting_requests[each.request_id] = request

    def cancel(self, name: str) -> None:
        if request := self.scheduler.remove(name):
            self._release([request])

    def fail(self, requests: list[Request], error: Exception) -> None:
        for request in requests:
            self.cancel(request.state.request_id)
            self._report(request.state, error)

    def close(self) -> None:
        self._model.close()

    def step(self) -> None:
        """If the server fails twice with no token in between, the requests get its error."""
        try:
            self._admit()
            self._run_fitting()
        except _SERVER_FAILURES as error:
            if self._is_recovering:
                self.fail(self.requests, error)
            else:
                self._preempt(self.scheduler.active_requests.values())
            self._is_recovering = not self._is_recovering

    def _check(self, request: Request) -> None:
        self._sampler.check(request)
        name, tokens, scheduler = request.state.request_id, request.tokens, self.scheduler
        if name in scheduler.active_requests or name in scheduler.waiting_requests:
            raise ValueError(f"request {name!r} is running already")
        vocabulary = self._model.vocabulary
        tokens[:] = map(operator.index, tokens)
        if not tokens or not all(0 <= token < vocabulary for token in tokens):
            raise ValueError(f"a prompt must have tokens, and each from 0 to {vocabulary - 1}")
        if len(tokens) > self._model.most_positions:
            raise self._too_long()
        if not scheduler.can_hold_request(len(tokens)):
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, but the pool holds "
                f"{scheduler.max_single_request_tokens}: raise attach's max_tokens"
            )

    def _too_long(self) -> ValueError:
        return ValueError(
            f"in a batch, this model's positions end at {self._model.most_positions} tokens"
        )

    def _admit(self) -> None:
        active = self.scheduler.active_requests.values()
        for request in self.scheduler.admit():
            try:
                sequence, moved = self._model.new_sequence()
            except (attnd.Draining, attnd.ResourceExhausted):
                if not any(other.sequence for other in active):
                    raise
                return self._preempt((r for r in active if not r.sequence), for_room=True)
            if moved:  # The old pool frees its sequences as it is dropped.
                for other in active:
                    other.sequence = other.cached = 0
            request.sequence = sequence
            if request.state.status == RequestStatus.PENDING:
                request.state.status = RequestStatus.PREFILLING
        self._preempt(r for r in active if not r.sequence)

    def _run_fitting(self) -> None:
        """Other caches, and a smaller group for windows, can leave less room than was counted."""
        most_tokens = None
        while chosen := self.scheduler.next_pass(most_tokens):
            try:
                return self._run(chosen)
            except attnd.ResourceExhausted as error:
                *others, newest = self.scheduler.active_requests.values()
                if (tokens := sum(count for _, count in chosen)) > len(chosen):
                    most_tokens = max(tokens // 2, len(chosen))
                elif others:
                    self._preempt([newest], for_room=True)
                else:
                    self.fail([newest], error)

    def _run(self, chosen: _Pass) -> None:
        pieces = [
            Piece(r.sequence, r.cached, r.tokens[r.cached : r.cached + count], count == r.left)
            for r, count in chosen
        ]
        logits = self._model.run(pieces)
        for request, count in chosen:
            request.cached += count
        if not (sampling := [request for request, _ in chosen if request.left == 0]):
            return
        self._is_recovering = False
        outputs, ended = [], []
        for request, picked in zip(sampling, self._sampler.sample(sampling, logits), strict=True):
            if picked is None:
                self.fail([request], ValueError("its logits are not finite"))
                continue
            state = request.state
            state.status = RequestStatus.DECODING
            request.tokens.append(picked[0])
            if has_ended := state.update_and_check_completion(*picked):
                self.scheduler.remove(state.request_id)
                ended.append(request)
            elif len(request.tokens) > self._model.most_positions:
                self.fail([request], self._too_long())
                continue
            if has_ended or state.streaming:
                outputs.append(state.to_generation_output())
        self._release(ended)
        self._deliver(outputs)

    def _preempt(self, requests: Iterable[Request], *, for_room: bool = False) -> None:
        self._release(leaving := list(requests))
        for request in reversed(leaving):
            self.scheduler.preempt(request, for_room=for_room)

    def _release(self, requests: list[Request]) -> None:
        if sequences := [request.sequence for request in requests if request.sequence]:
            with contextlib.suppress(attnd.Error):  # They go with their pool or their lease.
                self._model.release(sequences)

    def _report(self, state: RequestState, error: Exception) -> None:
        state.status, state.error = RequestStatus.FAILED, str(error)
        self._deliver([state.to_generation_output()])
