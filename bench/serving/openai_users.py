"""Streams answers to concurrent users from `transformers serve`, with attnd and without it.

Each side is timed in turn on new prompts, so that neither can reuse a prefix.
"""

import argparse
import asyncio
import contextlib
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

import openai

from bench.lib.harness import Failure, serve
from bench.lib.report import print_header, print_row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOCAL = ("transformers.cli.transformers", "serve", "--continuous-batching")
ON_ATTND = ("attnd.transformers.serve",)
WORDS = ("river", "stone", "light", "house", "garden", "winter", "market", "music", "road", "bird")


@contextlib.contextmanager
def endpoint(command: Sequence[str], server: str = "") -> Iterator[str]:
    """Runs a Python module that takes the options of `transformers serve`, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"ATTND_SERVER": server},
            stdout=log,
            stderr=log,
        ) as process,
    ):
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        yield f"http://127.0.0.1:{port}/v1"
                        return
                time.sleep(0.2)
            log.seek(0)
            raise Failure(log.read())
        finally:
            process.terminate()


def prompts(users: int, words: int, seed: int) -> list[str]:
    draw = random.Random(seed)
    return [f"{' '.join(draw.choices(WORDS, k=words))}\nTell a long story." for _ in range(users)]


def answers(url: str, model: str, texts: Sequence[str], tokens: int) -> list[tuple[str, int]]:
    """Each user's greedy answer, and its number of tokens."""

    async def answer(client: openai.AsyncOpenAI, text: str) -> tuple[str, int]:
        said, count = "", 0
        async for chunk in await client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": text}],
            max_tokens=tokens,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        ):
            said += "".join(choice.delta.content or "" for choice in chunk.choices)
            count = chunk.usage.completion_tokens if chunk.usage else count
        return said, count

    async def all_users() -> list[tuple[str, int]]:
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=url, api_key="none", http_client=direct, timeout=3600, max_retries=0
        ) as client:
            return await asyncio.gather(*(answer(client, text) for text in texts))

    return asyncio.run(all_users())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--words", type=int, nargs="+", default=[16, 2000], help="of a prompt")
    parser.add_argument("--tokens", type=int, default=64, help="of an answer")
    parser.add_argument("--rounds", type=int, default=3)
    options, local_options = parser.parse_known_args()
    common = options.model, "--device", options.device, "--dtype", options.dtype
    with (
        serve(options.device) as server,
        endpoint([*LOCAL, *common, *local_options]) as local,
        endpoint([*ON_ATTND, *common], server.address) as remote,
    ):
        for url in (local, remote):
            answers(url, options.model, prompts(options.users, 4, -1), 4)
        print_header(["Words", "Local tokens/s", "attnd tokens/s", "Ratio", "Equal answers"])
        for words in options.words:
            rates: dict[str, list[float]] = {local: [], remote: []}
            equal = 0
            for turn in range(options.rounds):
                texts, said = prompts(options.users, words, words + turn), []
                for url, own in rates.items():
                    start = time.perf_counter()
                    said.append(answers(url, options.model, texts, options.tokens))
                    own.append(sum(n for _, n in said[-1]) / (time.perf_counter() - start))
                equal += sum(a == b for a, b in zip(*said, strict=True))
            theirs, ours = map(statistics.median, rates.values())
            cells = f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"
            print_row([words, *cells, f"{equal} of {options.users * options.rounds}"])


if __name__ == "__main__":
    main()
