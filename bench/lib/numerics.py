"""attnd's types in PyTorch, and the errors that it promises to stay within."""

import torch

# In the order of the enumeration DType.
DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}
TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 6e-3, "fp8": 7e-2, "int8": 4e-2}
PROJECTION_TOLERANCES = {"f32": 1e-5, "f16": 5e-4, "bf16": 4e-3}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())
