"""Generates with vLLM in a process of its own, and writes what the plugin's tests compare."""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict
from PIL import Image
from vllm import LLM, AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

import attnd
from attnd.vllm._passes import Group


def count_replays(worker: Any) -> None:
    """Of the CUDA graphs that have attnd's layers in them."""
    begin, worker.replays = Group.begin_replay, 0

    def counted(*arguments: Any) -> None:
        worker.replays += 1
        begin(*arguments)

    Group.begin_replay = counted


def describe(worker: Any) -> dict[str, Any]:
    caches = {cache.untyped_storage().data_ptr(): cache for cache in worker.model_runner.kv_caches}
    passes = getattr(worker, "_passes", None)
    return {
        "local_bytes": sum(cache.untyped_storage().nbytes() for cache in caches.values()),
        "resident_bytes": int(Path("/proc/self/statm").read_text().split()[1])
        * os.sysconf("SC_PAGESIZE"),
        "pool": passes and passes.pool.handle,
        "pool_bytes": passes and passes.pool.inspect().bytes,
        "groups": passes and [MessageToDict(group) for group in passes.pool.spec.groups],
        "replays": getattr(worker, "replays", 0),
        "ranks": passes and worker._remote._count,
    }


def delete_pool(worker: Any) -> None:
    pool = worker._passes.pool
    with attnd.Client(pool.address) as client:
        client.open_pool(pool.handle).delete()


def each_logprob(output: Any) -> list[float]:
    return [
        step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)
    ]


def summary(requests: list[Any], workers: Any) -> dict[str, Any]:
    return {
        "tokens": [list(request.outputs[0].token_ids) for request in requests],
        "logprobs": [request.outputs[0].cumulative_logprob for request in requests],
        "prompts": [request.prompt_token_ids for request in requests],
        "each_logprob": [each_logprob(request.outputs[0]) for request in requests],
        "cached_tokens": sum(request.num_cached_tokens for request in requests),
        "workers": workers,
    }


def run_one_engine(job: Any, sampling: SamplingParams) -> dict[str, Any]:
    llm = LLM(**job["engine"], disable_log_stats=False)
    llm.collective_rpc(count_replays)
    # The second round finds its prefixes in the cache.
    requests = [request for _ in range(2) for request in llm.generate(job["prompts"], sampling)]
    result = summary(requests, llm.collective_rpc(describe))
    for kind in ("draft", "accepted"):
        name = f"vllm:spec_decode_num_{kind}_tokens"
        result[kind] = sum(metric.value for metric in llm.get_metrics() if metric.name == name)
    if job["lose_pool"]:
        llm.collective_rpc(delete_pool)
        try:
            llm.generate(job["prompts"], SamplingParams(max_tokens=1))
        except attnd.Error as error:
            result["error"] = str(error)
    return result


async def run_two_engines(job: Any, sampling: SamplingParams) -> dict[str, Any]:
    """Each answers one round."""
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**job["engine"]))

    async def answer(prompt: Any, name: str, engine: int) -> Any:
        stream = llm.generate(prompt, sampling, name, data_parallel_rank=engine)
        return [request async for request in stream][-1]

    try:
        prompts = list(enumerate(job["prompts"]))
        answers = [answer(p, f"{engine}-{i}", engine) for engine in range(2) for i, p in prompts]
        return summary(await asyncio.gather(*answers), await llm.collective_rpc(describe))
    finally:
        llm.shutdown()


def main() -> None:
    job = json.loads(sys.argv[1])
    for prompt in job["prompts"]:
        if isinstance(prompt, dict) and (paths := prompt.pop("images", None)):
            prompt["multi_modal_data"] = {"image": [Image.open(path) for path in paths]}
    sampling = SamplingParams(temperature=0, max_tokens=job["tokens"], ignore_eos=True, logprobs=0)
    if "data_parallel_size" in job["engine"]:
        result = asyncio.run(run_two_engines(job, sampling))
    else:
        result = run_one_engine(job, sampling)
    Path(job["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
