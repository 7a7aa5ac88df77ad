"""Generates with vLLM in a process of its own, and writes what test_vllm.py compares."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams


def describe(worker: Any) -> dict[str, Any]:
    caches = {cache.untyped_storage().data_ptr(): cache for cache in worker.model_runner.kv_caches}
    pool = getattr(worker, "_pool", None)
    return {
        "local_bytes": sum(cache.untyped_storage().nbytes() for cache in caches.values()),
        "resident_bytes": int(Path("/proc/self/statm").read_text().split()[1])
        * os.sysconf("SC_PAGESIZE"),
        "pool": pool and pool.handle,
        "pool_bytes": pool and pool.inspect().bytes,
    }


def main() -> None:
    job = json.loads(sys.argv[1])
    llm = LLM(**job["engine"])
    sampling = SamplingParams(temperature=0, max_tokens=job["tokens"], ignore_eos=True, logprobs=0)
    # The second round finds its prefixes in the cache.
    outputs = [r.outputs[0] for _ in range(2) for r in llm.generate(job["prompts"], sampling)]
    result = {
        "tokens": [list(output.token_ids) for output in outputs],
        "logprobs": [output.cumulative_logprob for output in outputs],
        "workers": llm.collective_rpc(describe),
    }
    Path(job["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
