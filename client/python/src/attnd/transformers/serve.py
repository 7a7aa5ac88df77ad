"""Runs `transformers serve --continuous-batching` with each model's KV cache on attnd.

It takes that command's arguments too, and connects to $ATTND_SERVER, or 127.0.0.1:50051.
"""

import argparse
import functools
import sys
from typing import Any

import typer
from transformers import ContinuousBatchingConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from attnd.transformers import attach


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        parser.error(f"attnd does not take {self.option_strings[0]}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m attnd.transformers.serve", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--max-tokens", type=int, default=65536, help="the pool's size, over all requests"
    )
    parser.add_argument(
        "--cache-dtype", choices=["fp8", "int8"], help="the default is the model's type"
    )
    for refused in ("--cb-num-blocks", "--cb-max-memory-percent"):
        parser.add_argument(refused, nargs="?", action=_Refuse, help=argparse.SUPPRESS)
    return parser


def _attach_each_model(options: argparse.Namespace) -> None:
    loader: Any = getattr(model_manager, "ModelLoader", model_manager.ModelManager)
    load = loader._load_model

    @functools.wraps(load)
    def load_and_attach(*args: Any, **kwargs: Any) -> Any:
        model = load(*args, **kwargs)
        attach(model, max_tokens=options.max_tokens, cache_dtype=options.cache_dtype)
        # Or older releases refuse a model only at its first request.
        eager = ContinuousBatchingConfig(use_cuda_graph=False)
        model.init_continuous_batching(continuous_batching_config=eager).destroy()
        return model

    loader._load_model = load_and_attach


# Newer releases load a model in a spawned process, which imports this module under another name.
if __name__ in ("__main__", "__mp_main__"):
    _options, _rest = _parser().parse_known_args(sys.argv[1:])
    _attach_each_model(_options)
    if __name__ == "__main__":
        _command = typer.Typer(add_completion=False)
        _command.command()(Serve)
        _command(["--continuous-batching", *_rest], prog_name="transformers serve")
