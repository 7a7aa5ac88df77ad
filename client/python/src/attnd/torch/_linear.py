"""The drop-in for `torch.nn.Linear`."""

import threading
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self

import torch
from torch import Tensor

import attnd
from attnd._handles import new_handle, owner_of
from attnd.torch import _ops
from attnd.torch._checks import check_function, check_module, check_tensor
from attnd.torch._modes import autocast_type, for_weights, without_gradient
from attnd.torch._process import Owner, default_client
from attnd.torch._versions import version_of
from attnd.v1 import attnd_pb2 as pb

_PRECISIONS = {"exact": pb.PRECISION_EXACT, "fp8": pb.PRECISION_FP8, "int8": pb.PRECISION_INT8}


class WithoutWeights(torch.nn.Module):
    """A module whose weights may exist only on the server. It then cannot be saved or loaded."""

    dropped = True

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.dropped:
            raise attnd.FailedPrecondition(
                f"drop_weights=True removed {prefix}weight, so a state_dict would lack it"
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if self.dropped and any(key.startswith(prefix) for key in state_dict):
            raise attnd.FailedPrecondition(
                f"drop_weights=True removed {prefix}weight, so it cannot be loaded"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Linear(WithoutWeights):
    """A `torch.nn.Linear` that is computed on the server.

    It shares `linear`'s weight and bias, as buffers, and uploads them again when they have changed
    or the server has restarted. The server's copy is freed when the module is closed or dropped. A
    backward pass through it raises `attnd.Unsupported`.

    Args:
        device: The server's name for the device to use.
        precision: The coarsest arithmetic to permit.
        drop_weights: Keeps no weight or bias here. The module then cannot be saved, loaded or cast,
            and does not outlive a restart of the server.
    """

    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        linear: torch.nn.Linear,
        *,
        client: attnd.Client | None = None,
        device: str = "",
        precision: Literal["exact", "fp8", "int8"] = "exact",
        drop_weights: bool = False,
    ) -> None:
        super().__init__()
        if precision not in _PRECISIONS:
            raise attnd.InvalidArgument(
                f"precision is {precision!r}, but must be 'exact', 'fp8' or 'int8'"
            )
        check_module("linear", linear, torch.nn.Linear)
        check_function(torch.nn.Linear, "forward")
        self._options = attnd.ProjectionOptions(precision=_PRECISIONS[precision])
        self._owner = Owner("this Linear", "make it after the fork")
        self._client, self._device = client or default_client(), device
        self._handle = new_handle(self)
        self._closed = False
        self._uploaded: object = None
        self._lock = threading.Lock()
        self.dropped = drop_weights
        self.register_buffer("weight", linear.weight)
        self.register_buffer("bias", linear.bias)
        self._upload()
        if drop_weights:
            self.weight = self.bias = None
            self._uploaded = self._versions()

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return without_gradient(self._project(input).to(autocast_type(input)), input)
        weight = self.weight
        outputs = self.out_features if weight is None else weight.shape[0]
        x = for_weights("input", input, self._dtype if weight is None else weight.dtype)
        y: Tensor = torch.ops.attnd.linear(x, self._handle, outputs)
        return y.to(autocast_type(input))

    def _project(self, input: Tensor) -> Tensor:
        self._owner.check()
        check_tensor("input", input)
        if self._closed:
            raise attnd.CacheLost("cache lost: this Linear is closed")
        with self._lock:
            if self._versions() != self._uploaded:
                self._upload()
            resident = self.resident
        x = for_weights("input", input, self._dtype).detach()
        try:
            y = self._client.project(x, resident, None, self._options, in_stream=True).out
        except attnd.CacheLost:
            if self.dropped:
                raise
            with self._lock:
                if self.resident is resident:
                    self._upload()
            y = self._client.project(x, self.resident, None, self._options, in_stream=True).out
        return y

    def close(self) -> None:
        self._closed = True
        if self._owner.is_current:
            self.resident.close()

    def extra_repr(self) -> str:
        spec = self.resident.spec
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={spec.bias}, server_device={spec.device}"

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise attnd.Unsupported(
            "attnd's Linear holds a connection, so it cannot be copied or pickled: use state_dict()"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts and moves shared parameters in place, as PyTorch does, so that ties are kept."""
        for tensor in self._buffers.values():
            if isinstance(tensor, torch.nn.Parameter):
                changed = fn(tensor.detach())
                if torch._has_compatible_shallow_copy_type(tensor, changed):
                    tensor.data = changed
        with torch.no_grad():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _versions(self) -> object:
        for name, tensor in (("weight", self.weight), ("bias", self.bias)):
            if tensor is not None:
                check_tensor(name, tensor)
        return version_of(self.weight), version_of(self.bias)

    def _upload(self) -> None:
        if self.weight is None:
            raise attnd.FailedPrecondition("this Linear has changed, but has no weight to upload")
        versions = self._versions()
        self._uploaded = None
        if hasattr(self, "resident"):
            self.resident.close()
        # It sends copies, since reading through NumPy would keep PyTorch from reporting writes.
        bias = None if self.bias is None else self.bias.detach().clone()
        self.resident: attnd.Weight = self._client.upload_weight(
            self.weight.detach().clone(), bias, device=self._device
        )
        self.out_features, self.in_features = self.weight.shape
        self._dtype, self._uploaded = self.weight.dtype, versions


_ops.define(
    "linear",
    "(Tensor x, int linear, SymInt outputs) -> Tensor",
    lambda x, linear, _: owner_of(linear)._project(x),
    lambda x, _, outputs: x.new_empty(*x.shape[:-1], outputs),
)
_ops.refuse_gradients("linear")
