"""The tensors of one Attend, Project or Step message, on the wire and in a region."""

import functools
from dataclasses import dataclass
from typing import Any, Generic

from attnd import errors
from attnd._data import _tensors
from attnd._data._tensors import FLOATS, Form, Signature, T
from attnd._transport._io import Bytes
from attnd.v1 import attnd_pb2 as pb

Request = pb.AttendRequest | pb.ProjectRequest | pb.StepRequest
Response = pb.AttendResponse | pb.ProjectResponse | pb.StepResponse

_RESPONSES: dict[type[Request], type[Response]] = {
    pb.AttendRequest: pb.AttendResponse,
    pb.ProjectRequest: pb.ProjectResponse,
    pb.StepRequest: pb.StepResponse,
}
_ALIGNMENT = 256
_DATA_FIELD = pb.Tensor.DESCRIPTOR.fields_by_name["data"].number


class Result(Generic[T]):
    """What a call gives, in the library, on the device and in the type of its first tensor.

    `out` is [tokens, Hq, Dv] for attention, and has the weight's outputs last for a projection or a
    fused step.
    """

    __slots__ = ("_execution", "_lse", "_response", "out")

    def __init__(
        self,
        out: T,
        lse: T | None,
        execution: pb.Execution | bytes,
        response: type[Response] = pb.StepResponse,
    ) -> None:
        self.out = out
        self._lse = lse
        self._execution = execution  # Most steps never read it, so it may be a whole response.
        self._response = response

    @property
    def execution(self) -> pb.Execution:
        """Names the kernel and says where the time went. For a split call, the times are sums."""
        if isinstance(self._execution, bytes):
            self._execution = self._response.FromString(self._execution).execution
        return self._execution

    @property
    def lse(self) -> T:
        """[tokens, Hq] in f32: the natural logarithm of the softmax's denominator."""
        if self._lse is None:
            raise errors.FailedPrecondition(
                "only attend, and a step with want_lse=True, return lse"
            )
        return self._lse


def add_times(total: pb.Execution, part: pb.Execution) -> None:
    times = {
        name: getattr(total, name) + getattr(part, name)
        for name in ("queue_us", "plan_us", "copy_us", "kernel_us")
    }
    # A small last part may have run exactly, but the whole is as coarse as its coarsest part.
    if part.precision != pb.PRECISION_EXACT or total.precision == pb.PRECISION_EXACT:
        total.CopyFrom(part)
    total.MergeFrom(pb.Execution(**times))


def field_prefix(number: int, size: int) -> bytes:
    """What precedes a length-delimited protobuf field of `size` bytes."""
    prefix = bytearray()
    for value in (number << 3 | 2, size):
        while value >= 0x80:
            prefix.append(value & 0x7F | 0x80)
            value >>= 7
        prefix.append(value)
    return bytes(prefix)


@dataclass(frozen=True, eq=False)
class Payload:
    """The forms of a message's tensors. Steps repeat them, so what follows from them is cached."""

    request: type[Request]
    inputs: dict[str, Form]  # By the names of their fields.
    outputs: dict[str, Form]  # Some of out and lse.

    @functools.cached_property
    def response(self) -> type[Response]:
        return _RESPONSES[self.request]

    @functools.cached_property
    def device(self) -> Any:
        return next(iter(self.inputs.values())).device

    @functools.cached_property
    def size(self) -> int:
        """The bytes of the request's tensors or of the response's, whichever is more."""
        sides = self.inputs, self.outputs
        return max(sum(form.size for form in side.values()) for side in sides)

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where each input and output starts in a region, and where the last one ends."""
        offsets = [0]
        for form in (self.inputs | self.outputs).values():
            offsets.append(offsets[-1] + -(-form.size // _ALIGNMENT) * _ALIGNMENT)
        return offsets

    @functools.cached_property
    def _prefixes(self) -> dict[str, bytes]:
        """For each tensor, its field up to the first element, as protobuf would write it."""
        prefixes = {}
        for name, form in (self.inputs | self.outputs).items():
            prefix = form.header().SerializeToString() + field_prefix(_DATA_FIELD, form.size)
            message: Any = (self.request if name in self.inputs else self.response).DESCRIPTOR
            numbers = []
            for field in self._path(name):
                numbers.append(message.fields_by_name[field].number)
                message = message.fields_by_name[field].message_type
            for number in reversed(numbers):
                prefix = field_prefix(number, len(prefix) + form.size) + prefix
            prefixes[name] = prefix
        return prefixes

    def _path(self, name: str) -> tuple[str, ...]:
        """The fields that lead to a tensor. protobuf joins a second `fused` to the first."""
        if name == "hidden":
            return "fused", name
        return ("y",) if name == "out" and self.request is pb.ProjectRequest else (name,)

    def _tensor(self, message: Request | Response, name: str) -> Any:
        return functools.reduce(getattr, self._path(name), message)

    def row_bytes(self, *names: str) -> int:
        """Of one row of each of the named tensors that there is."""
        forms = (form for name, form in (self.inputs | self.outputs).items() if name in names)
        return sum(form.reshaped(*form.shape[1:]).size for form in forms)

    def check_out(self, out: Any) -> None:
        form = self.outputs["out"]
        if _tensors.signature(out) != (form.dtype, form.shape, form.device):
            raise errors.InvalidArgument(
                f"out is {out.dtype} {list(out.shape)}, but must be {form.dtype} "
                f"{list(form.shape)} and {_place(form)}"
            )
        if not _tensors.is_writable(out):
            raise errors.InvalidArgument("out is read-only, expanded or needs gradients")

    def encode(self, tensors: list[Any]) -> list[Bytes]:
        """The request's tensor fields. Their elements are not copied, as protobuf would."""
        parts: list[Bytes] = []
        for (name, form), tensor in zip(self.inputs.items(), tensors, strict=True):
            parts += self._prefixes[name], form.encode(tensor)
        return parts

    def decode(self, answer: memoryview) -> tuple[dict[str, Any], pb.Execution | bytes]:
        """Copies each output once where it can. protobuf would copy it three times more."""
        outputs = {}
        for name, form in self.outputs.items():
            prefix = self._prefixes[name]
            # attnd writes the tensors first. protobuf allows any order, which is only slower.
            if answer[: len(prefix)] == prefix:
                end = len(prefix) + form.size
                outputs[name], answer = form.decode(answer[len(prefix) : end]), answer[end:]
        if len(outputs) == len(self.outputs):
            return outputs, bytes(answer)
        response = self.response.FromString(bytes(answer))
        for name, form in self.outputs.items():
            if name not in outputs:
                outputs[name] = form.decode(self._tensor(response, name).data)
        return outputs, response.execution

    def encode_slices(self, region: int, generation: int) -> bytes:
        """The request's tensor fields, for tensors that lie in a region at `offsets`."""
        request = self.request()
        forms = self.inputs | self.outputs
        for (name, form), offset in zip(forms.items(), self.offsets, strict=False):
            place = pb.RegionSlice(
                region=region, offset=offset, size=form.size, generation=generation
            )
            if name in self.outputs:
                getattr(request.regions, name).CopyFrom(place)
            else:
                self._tensor(request, name).CopyFrom(form.header())
                self._tensor(request, name).slice.CopyFrom(place)
        return request.SerializeToString()


def describe(request: type, tensors: dict[str, Any], value_dim: int, want_lse: bool) -> Payload:
    """Checks what the client relies on. The server checks the rest."""
    signatures = map(_tensors.signature, tensors.values())
    return _describe(request, value_dim, want_lse, tuple(tensors), *signatures)


@functools.lru_cache(maxsize=256)
def _describe(
    request: type[Request],
    value_dim: int,
    want_lse: bool,
    names: tuple[str, ...],
    *signatures: Signature,
) -> Payload:
    inputs = _forms(names, signatures, 3)
    first = inputs[names[0]]
    if "v" in inputs and inputs["v"].shape[:2] != inputs["k"].shape[:2]:
        raise errors.InvalidArgument(
            f"v has shape {list(inputs['v'].shape)}, but must have the rows and heads of k's "
            f"{list(inputs['k'].shape)}"
        )
    outputs = {}
    if "q" in inputs:
        tokens, heads, _ = first.shape
        outputs["out"] = first.reshaped(tokens, heads, value_dim)
        if want_lse:
            outputs["lse"] = first.reshaped(tokens, heads).in_f32()
    return Payload(request, inputs, outputs)


def describe_product(request: type, tensors: dict[str, Any], outputs: int) -> Payload:
    """The same for a projection or a fused step, whose first tensor has the tokens."""
    signatures = map(_tensors.signature, tensors.values())
    return _describe_product(request, outputs, tuple(tensors), *signatures)


@functools.lru_cache(maxsize=256)
def _describe_product(
    request: type[Request], outputs: int, names: tuple[str, ...], *signatures: Signature
) -> Payload:
    inputs = _forms(names, signatures, 2)
    first = inputs[names[0]]
    return Payload(request, inputs, {"out": first.reshaped(first.shape[0], outputs)})


def _forms(names: tuple[str, ...], signatures: tuple[Signature, ...], rank: int) -> dict[str, Form]:
    forms = {
        name: _tensors.form_of(name, signature, 1 if name == "bias" else rank, FLOATS)
        for name, signature in zip(names, signatures, strict=True)
    }
    first = forms[names[0]]
    for name, form in forms.items():
        if form.device != first.device:
            raise errors.InvalidArgument(
                f"{name} is {_place(form)}, but {names[0]} is {_place(first)}"
            )
    return forms


def _place(form: Form) -> str:
    return "a NumPy array" if form.device is None else f"a PyTorch tensor on {form.device}"
