"""Times `generate_batch` on requests of mixed lengths, locally and through attnd.

The model has Llama-3-8B's shape and random weights, and shares its device with the server. Each
setting keeps its manager from a first round, so that its graphs are captured before it is timed.
"""

import argparse
import gc
import itertools
import random
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from attnd.transformers import attach
from bench.lib.harness import Failure, serve
from bench.lib.llama import make_model
from bench.lib.report import print_header, print_row


@dataclass(frozen=True)
class Setting:
    attention: str
    graphs: bool
    asynchronous: bool = False
    compiled: bool = False


def prompts(options: argparse.Namespace, vocabulary: int, seed: int) -> list[list[int]]:
    """The lengths are log-uniform, and the same for each seed. No two share a prefix."""
    lengths, tokens = random.Random(0), random.Random(seed)
    return [
        tokens.choices(range(vocabulary), k=round(16 * (options.longest / 16) ** lengths.random()))
        for _ in range(options.requests)
    ]


def tokens_a_second(model: Any, setting: Setting, options: argparse.Namespace) -> float:
    generation = GenerationConfig(max_new_tokens=options.tokens, do_sample=False, eos_token_id=-1)
    config = ContinuousBatchingConfig(
        use_cuda_graph=setting.graphs,
        use_async_batching=setting.asynchronous,
        default_compile_level=int(setting.compiled),
    )
    try:
        for seed in range(2):
            inputs = prompts(options, model.config.vocab_size, seed)
            start = time.perf_counter()
            results = model.generate_batch(
                inputs, generation, config, progress_bar=False, persistent_manager=True
            )
            seconds = time.perf_counter() - start
            generated = sum(len(result.generated_tokens) for result in results.values())
            if generated != len(inputs) * options.tokens:
                errors = {result.error for result in results.values()} - {None}
                raise Failure(f"{setting} gave {generated} tokens: {errors}")
    finally:
        model.destroy_cached_continuous_batching_manager()
        gc.collect()
        torch.cuda.empty_cache()
    return float(generated / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="a model small enough for the CPU")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--longest", type=int, default=2048, help="prompt")
    parser.add_argument("--tokens", type=int, default=128, help="of an answer")
    parser.add_argument("--local", nargs="+", default=["sdpa"], help="attention implementations")
    parser.add_argument("--compile", action="store_true", help="adds compiled settings")
    parser.add_argument("--eager", action="store_true", help="adds settings without graphs")
    options, flags = parser.parse_known_args()
    model = make_model(options.device, options.tiny)
    on_gpu = model.device.type == "cuda"
    # Each is (graphs, compiled).
    kinds = [
        (on_gpu, False),
        *[(False, False)] * options.eager,
        *[(on_gpu, True)] * options.compile,
    ]
    print_header(["Attention", "Graphs", "Asynchronous", "Compiled", "Tokens/s"])

    def rate_of(setting: Setting) -> float:
        rate = tokens_a_second(model, setting, options)
        print_row([*vars(setting).values(), f"{rate:.0f}"])
        return rate

    local = []
    for attention, (graphs, compiled) in itertools.product(options.local, kinds):
        model.set_attn_implementation(attention)
        # With graphs and no mask, asynchronous batching is transformers' own choice.
        asynchronous = graphs and attention.startswith("flash")
        local.append(rate_of(Setting(attention, graphs, asynchronous, compiled)))
    model.set_attn_implementation("sdpa")
    room = sum(len(prompt) + options.tokens + 16 for prompt in prompts(options, 1, 0))
    with (
        serve(options.device, *flags) as server,
        attach(model, server.address, max_tokens=2 * room),
    ):
        ours = [rate_of(Setting("attnd", graphs, False, compiled)) for graphs, compiled in kinds]
    print(f"attnd's fastest is {max(ours) / max(local):.2f}x the fastest local setting")


if __name__ == "__main__":
    main()
