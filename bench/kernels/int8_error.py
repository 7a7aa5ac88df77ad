"""Gives each int8 kernel's error on the tensors that a real model makes from a real text.

Every layer's Q, K and V, and every projection's x, are captured from a run in f32. A kernel's
result for each is compared with float64. The model then runs again on that kernel's results, which
gives its perplexity.
"""

import argparse
import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import attnd
from bench.lib.harness import ROOT, serve
from bench.lib.numerics import relative_error
from bench.lib.report import print_header, print_row

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
INT8 = "PRECISION_INT8"

# Attention on q, k and v, each [heads, tokens, D], or a projection of x by a weight and a bias.
Operation = Callable[..., torch.Tensor]


def plain_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    batch = (tensor[None] for tensor in (q, k, v))
    return scaled_dot_product_attention(*batch, is_causal=True, enable_gqa=True)[0]


def attend_on(client: attnd.Client, kernel: str, *tensors: torch.Tensor) -> torch.Tensor:
    q, k, v = (tensor.transpose(0, 1) for tensor in tensors)
    options = attnd.AttentionOptions(causal=True, precision=INT8)
    result = client.attend(q, k, v, options, placement=attnd.Placement(kernel=kernel))
    return result.out.transpose(0, 1)


def project_on(
    client: attnd.Client, kernel: str, x: torch.Tensor, weight: torch.Tensor, bias: Any
) -> torch.Tensor:
    options = attnd.ProjectionOptions(kernel=kernel, precision=INT8)
    return client.project(x, weight, bias, options).out


class Model:
    """A causal language model whose attention and whose layers' projections can be replaced."""

    def __init__(self, name: str, text: Path, tokens: int) -> None:
        self._operations: dict[str, Operation] = {}
        AttentionInterface.register("replaced", self._attend)
        self._model = AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="replaced", dtype=torch.float32
        )
        for module in self._model.base_model.modules():
            if isinstance(module, torch.nn.Linear | Conv1D):
                module.forward = functools.partial(self._project, module)
        words = " ".join(text.read_text().split())
        self._ids = AutoTokenizer.from_pretrained(name)(
            words, return_tensors="pt", truncation=True, max_length=tokens
        ).input_ids

    def _attend(self, _module: Any, *tensors: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        out = self._operations["attention"](*(tensor[0] for tensor in tensors[:3]))
        return out.transpose(0, 1)[None].contiguous(), None

    def _project(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        bias = None if module.bias is None else module.bias.detach()
        return self._operations["projection"](x, weight.detach(), bias)

    def perplexity(self, **replaced: Operation) -> float:
        self._operations = PLAIN | replaced
        with torch.no_grad():
            return math.exp(self._model(self._ids, labels=self._ids, use_cache=False).loss)

    def errors(self, kind: str, operation: Operation) -> list[float]:
        """Each call's error. The model continues from float64, so errors do not add up."""
        errors = []

        def compare(*tensors: Any) -> torch.Tensor:
            expected = PLAIN[kind](*(None if t is None else t.double() for t in tensors))
            errors.append(relative_error(operation(*tensors), expected))
            return expected.float()

        self.perplexity(**{kind: compare})
        return errors


PLAIN: dict[str, Operation] = {"attention": plain_attention, "projection": linear}


def int8_kernels(client: attnd.Client) -> Iterator[tuple[str, str, Operation]]:
    """Each int8 kernel's name and kind, and a function that runs it."""
    for device in client.status().devices:
        for kind, kernels, run in (
            ("attention", device.kernels, attend_on),
            ("projection", device.projection_kernels, project_on),
        ):
            for kernel in kernels:
                if "int8" in kernel.name:
                    yield kernel.name, kind, functools.partial(run, client, kernel.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=MODELS, help="with plain causal attention")
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--kernel", nargs="+", help="all of the server's int8 kernels by default")
    parser.add_argument("--errors-only", action="store_true", help="for a slow server")
    parser.add_argument("--server", help="the address of one that is running already")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        address = options.server or stack.enter_context(serve("cpu")).address
        client = stack.enter_context(attnd.Client(address, timeout=3600))
        kernels = [k for k in int8_kernels(client) if not options.kernel or k[0] in options.kernel]
        if not kernels:
            raise SystemExit(
                "the server has no such int8 kernel. Without VNNI or AMX, start "
                "build/tests/attnd_modelled and give its address as --server"
            )
        columns = ["Model", "Kernel", "Calls", "Median error", "Worst"]
        print_header(columns if options.errors_only else [*columns, "Perplexity", "In f32"])
        for name in options.model:
            model = Model(name, options.text, options.tokens)
            exact = None if options.errors_only else model.perplexity()
            for kernel, kind, operation in kernels:
                errors = model.errors(kind, operation)
                cells = [f"{error:.1e}" for error in (statistics.median(errors), max(errors))]
                if exact is not None:
                    cells += [f"{p:.3f}" for p in (model.perplexity(**{kind: operation}), exact)]
                print_row([name, kernel, len(errors), *cells])


if __name__ == "__main__":
    main()
