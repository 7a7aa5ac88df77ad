"""Picks each request's next token, under transformers' own logits processors."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from attnd.transformers._batching.scheduler import Request


class Sampler:
    def __init__(self, processors: Any, draws: bool, logprobs: bool) -> None:
        self._processors, self._draws, self._logprobs = processors, draws, logprobs

    def check(self, request: Request) -> None:
        self._processors.check_kwargs(request.state.logit_processor_kwargs)

    def sample(self, requests: list[Request], logits: Tensor) -> list[tuple[int, float | None]]:
        """Each one's token, with its log-probability if those are wanted."""
        scores, device = logits.float(), logits.device
        if self._processors.do_processing:
            shape = self._processors.tensors_required, len(requests)
            settings = self._processors.prepare_tensor_args(
                [SimpleNamespace(state=request.state, has_new_token=True) for request in requests],
                torch.empty(shape, dtype=torch.int32, device=device),
            )
            last = torch.tensor([request.tokens[-1] for request in requests], device=device)
            scores = self._processors(last, scores, settings)
        if self._draws:
            tokens = torch.multinomial(scores.softmax(-1), 1)
        else:
            tokens = scores.argmax(-1, keepdim=True)
        logprobs: list[float | None] = [None] * len(requests)
        if self._logprobs:
            logprobs = scores.log_softmax(-1).gather(1, tokens).flatten().tolist()
        return list(zip(tokens.flatten().tolist(), logprobs, strict=True))
