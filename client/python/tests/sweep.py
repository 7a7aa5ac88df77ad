"""Compares every causal-LM architecture of transformers, on attnd, with its local run.

Each must match or raise `attnd.Unsupported`, under `attach` and with `attn_implementation="attnd"`.
"""

import argparse
import collections
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from architectures import NAMES, build, shrunk_config
from models import WINDOW, generate, left_padded
from servers import Server, serve

import attnd
from attnd.transformers import CACHE_ARGUMENT, RemoteCache, attach

# Padded rows longer and shorter than the windows, and a row for which a model may make no mask.
_BATCHES = [left_padded(3 * WINDOW + 1, WINDOW + 3, 5), left_padded(2 * WINDOW + 3)]
_NEW_TOKENS = 5
_TOLERANCE = 1e-4  # Of each position's logits, relative to their norm.


class Outcome(NamedTuple):
    verdict: str  # "matches", "refused", "not run" or "FAILED".
    detail: str = ""


def check(name: str, server: Server) -> dict[str, Outcome]:
    """The outcome of each way to use attnd. $ATTND_SERVER must name `server`."""
    run = functools.partial(_run, decode=_OWN_DECODE.get(name, _generate))
    try:
        config = shrunk_config(name)
        model = build(name, config, "eager")
        eager, _ = run(model)
    except Exception as error:
        return dict.fromkeys(("attach", "alone"), Outcome("not run", _describe(error)))

    def compare(logits: torch.Tensor) -> Outcome:
        error, local = _error(logits, eager), "eager"
        # eager and sdpa differ for padding, which sees no key. A recurrent layer carries that on.
        if not error <= _TOLERANCE and model._supports_sdpa:
            sdpa = build(name, config, "sdpa")
            if _agree_without_padding(sdpa, model):
                error, local = _error(logits, run(sdpa)[0]), "sdpa"
        verdict = "matches" if error <= _TOLERANCE else "FAILED"
        return Outcome(verdict, f"error {error:.0e} against {local}")

    def attached() -> Outcome:
        with attach(model, server.address):
            try:
                logits, cache = run(model)
            except attnd.Unsupported as error:
                return Outcome("FAILED", f"attach accepted it, and then: {error}")
            if not isinstance(cache, RemoteCache) or not server.metric("attnd_sequences"):
                return Outcome("FAILED", "its cache is not on the server")
        return compare(logits)

    def alone() -> Outcome:
        calls = server.metric("attnd_calls_total", "Attend")
        logits, _ = run(build(name, config, "attnd"))
        if server.metric("attnd_calls_total", "Attend") == calls:
            return Outcome("FAILED", "it never called the server")
        return compare(logits)

    return {"attach": _outcome(attached), "alone": _outcome(alone)}


Decoded = tuple[list[torch.Tensor], Any]  # The logits of each step, and the cache.


def _generate(model: Any, inputs: Any) -> Decoded:
    output = generate(model, inputs, _NEW_TOKENS, use_cache=True, pad_token_id=0)
    return list(output.logits), output.get(CACHE_ARGUMENT)


def _step(model: Any, inputs: Any, use_cache: bool = True) -> Decoded:
    """Feeds the last tokens of the prompt one at a time."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    logits, cache, start = [], None, 0
    for stop in range(ids.shape[1] - _NEW_TOKENS + 1, ids.shape[1] + 1):
        given = {"attention_mask": mask[:, :stop], CACHE_ARGUMENT: cache, "use_cache": use_cache}
        output = model(ids[:, start:stop], **given)
        logits.append(output.logits[:, -1])
        if use_cache:
            cache, start = output[CACHE_ARGUMENT], stop
    return logits, cache


# MusicGen's generate() gives no logits, and BLT's cache fails in transformers itself.
_OWN_DECODE: dict[str, Callable[[Any, Any], Decoded]] = {
    "blt": functools.partial(_step, use_cache=False),
    "musicgen": _step,
    "musicgen_melody": _step,
}


@torch.no_grad()
def _run(model: Any, decode: Callable[[Any, Any], Decoded]) -> tuple[torch.Tensor, Any]:
    """The logits of every real token, in prefill and in decode, and the last cache."""
    logits: list[torch.Tensor] = []
    for inputs in _BATCHES:
        prefill = model(**inputs, use_cache=False).logits
        steps, cache = decode(model, inputs)
        logits += prefill[inputs["attention_mask"].bool()], *steps
    if not (joined := torch.cat(logits)).isfinite().all():
        raise ArithmeticError("its logits are not finite")
    return joined, cache


def _error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@torch.no_grad()
def _agree_without_padding(sdpa: Any, eager: Any) -> bool:
    """Whether sdpa follows all of the model's rules, so that it is as good a reference."""
    logits = (model(**_BATCHES[1], use_cache=False).logits for model in (sdpa, eager))
    return _error(*logits) <= _TOLERANCE


def _outcome(attempt: Callable[[], Outcome]) -> Outcome:
    try:
        return attempt()
    except attnd.Unsupported as error:
        return Outcome("refused", str(error))
    except Exception as error:
        return Outcome("FAILED", _describe(error))


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="model types; the default is all")
    names = parser.parse_args().names
    if unknown := set(names) - set(NAMES):
        parser.error(f"transformers {transformers.__version__} has no {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with serve() as server:
        os.environ["ATTND_SERVER"] = server.address
        for name in names:
            for way, (verdict, detail) in check(name, server).items():
                counts[way][verdict] += 1
                print(f"{name:28} {way:7} {verdict:8} {detail}", flush=True)
    for way, count in counts.items():
        print(f"transformers {transformers.__version__}, {way}: {dict(sorted(count.items()))}")
    return int(any(count["FAILED"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
