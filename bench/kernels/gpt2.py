"""Checks attnd on the Q, K and V that every layer of GPT-2 makes from a real text.

`capture` needs transformers and the model. `check` needs only the captured folder, so the two can
run on different machines.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention

from bench.lib.harness import ROOT, serve
from bench.lib.numerics import DTYPES, TOLERANCES, relative_error
from bench.lib.report import print_header, print_row


def capture(folder: Path, text: Path, tokens: int, dtype: str) -> None:
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    def record(
        module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, None]:
        tensors = {
            name: t.to(DTYPES[dtype]).contiguous() for name, t in {"q": q, "k": k, "v": v}.items()
        }
        save_file(tensors, folder / f"layer{module.layer_idx:02}.safetensors", {"format": "pt"})
        return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2), None

    folder.mkdir(parents=True, exist_ok=True)
    AttentionInterface.register("record", record)
    name = "openai-community/gpt2"
    words = " ".join(text.read_text().split())
    inputs = AutoTokenizer.from_pretrained(name)(
        words, return_tensors="pt", truncation=True, max_length=tokens
    )
    with torch.no_grad():
        AutoModel.from_pretrained(name, attn_implementation="record")(inputs.input_ids)


def check(folder: Path, device: str) -> None:
    layers = sorted(folder.glob("layer*.safetensors"))
    if not layers:
        raise SystemExit(f"{folder} has no captured layers")
    print_header(["Layer", "Kernel", "Error of out", "PyTorch's own", "Error of lse"])
    with serve(device) as server, tempfile.TemporaryDirectory() as scratch:
        output = f"{scratch}/out.safetensors"
        for layer in layers:
            report = server.run("attend", str(layer), "-o", output, "--causal")
            inputs, result = load_file(layer), load_file(output)
            q, k, v = (inputs[name].double() for name in "qkv")
            expected = scaled_dot_product_attention(q, k, v, is_causal=True)
            own = scaled_dot_product_attention(
                *(inputs[name].to(device) for name in "qkv"), is_causal=True
            )
            later = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
            lse = (q @ k.mT / q.shape[3] ** 0.5).masked_fill(later, -torch.inf).logsumexp(-1)
            errors = [relative_error(out, expected) for out in (result["out"], own.cpu())]
            errors.append(float((result["lse"] - lse).abs().max()))
            print_row([layer.stem, report.split(": ")[1].split()[0], *(f"{e:.1e}" for e in errors)])
            dtype = next(name for name, kind in DTYPES.items() if kind == inputs["q"].dtype)
            if not (errors[0] <= TOLERANCES[dtype] and errors[2] <= 1e-2):
                raise SystemExit(f"{layer} is outside the tolerance for {dtype}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["capture", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, default=ROOT / "LICENSE")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.step == "capture":
        capture(options.folder, options.text, options.tokens, options.dtype)
    else:
        check(options.folder, options.device)


if __name__ == "__main__":
    main()
