"""Drop-ins for PyTorch's `Linear` and attention, and the forward passes of a serving engine."""

from attnd.torch._linear import Linear
from attnd.torch._process import default_client
from attnd.torch._sdpa import scaled_dot_product_attention
from attnd.torch._stepper import Stepper

__all__ = ["Linear", "Stepper", "default_client", "scaled_dot_product_attention"]
