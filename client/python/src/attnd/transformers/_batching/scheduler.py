"""Chooses the tokens of each forward pass, within the pool's size. It makes no calls."""

from dataclasses import dataclass

from transformers.generation.continuous_batching.requests import RequestState

from attnd.transformers._store import PAGE_SIZE


@dataclass(eq=False)
class Request:
    state: RequestState
    #: The prompt, and then what has been generated.
    tokens: list[int]
    #: Its handle while it is active, and how many of the tokens that holds.
    sequence: int = 0
    cached: int = 0

    @property
    def left(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def pages(self) -> int:
        return -(-len(self.tokens) // PAGE_SIZE)


@dataclass(frozen=True)
class Limits:
    pool_tokens: int
    batch_tokens: int
    batch_requests: int
    #: The share of the pool that new requests leave for the active ones to grow into.
    margin: float
    prefill_first: bool


class Scheduler:
    """Requests start in order of arrival. `transformers serve` reads its sizes by these names."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pages = -(-limits.pool_tokens // PAGE_SIZE)
        self.max_single_request_tokens = self._pages * PAGE_SIZE
        self.active_requests: dict[str, Request] = {}
        self.waiting_requests: dict[str, Request] = {}
        self._is_full = False  # From a preemption until a request ends.

    def can_hold_request(self, tokens: int) -> bool:
        return tokens <= self.max_single_request_tokens

    def compute_free_capacity(self) -> float:
        return max(0, 1 - self._used_pages() / self._pages)

    def admit(self) -> list[Request]:
        """Makes the waiting requests active that have room, in the pool and in the next pass."""
        active, limits, admitted = self.active_requests, self._limits, []
        pages = self._pages * (1 - limits.margin) - self._used_pages()
        tokens = limits.batch_tokens - sum(request.left for request in active.values())
        for name, request in list(self.waiting_requests.items()):
            pages -= request.pages
            if active and (
                self._is_full or pages < 0 or tokens <= 0 or len(active) >= limits.batch_requests
            ):
                break
            tokens -= request.left
            active[name] = self.waiting_requests.pop(name)
            admitted.append(request)
        return admitted

    def next_pass(self, most_tokens: int | None = None) -> list[tuple[Request, int]]:
        """Some active requests, and how many tokens of each."""
        budget, chosen = most_tokens or self._limits.batch_tokens, []
        prefill_first = self._limits.prefill_first
        for request in sorted(
            self.active_requests.values(), key=lambda r: (r.left > 1) != prefill_first
        ):
            if count := min(request.left, budget):
                chosen.append((request, count))
                budget -= count
        return chosen

    def preempt(self, request: Request, *, for_room: bool) -> None:
        """It will compute its tokens again, before any request that is waiting now."""
        name = request.state.request_id
        self.waiting_requests = {name: self.active_requests.pop(name), **self.waiting_requests}
        request.sequence = request.cached = 0
        self._is_full |= for_room

    def remove(self, name: str) -> Request | None:
        self._is_full = False
        return self.active_requests.pop(name, None) or self.waiting_requests.pop(name, None)

    def _used_pages(self) -> int:
        return sum(request.pages for request in list(self.active_requests.values()))
