"""Drop-ins for `torch.nn.Linear` and `torch.nn.functional.scaled_dot_product_attention`."""

from attnd.torch._linear import Linear
from attnd.torch._process import default_client
from attnd.torch._sdpa import scaled_dot_product_attention

__all__ = ["Linear", "default_client", "scaled_dot_product_attention"]
