"""Projections, cut to the server's limits: by tokens, and an inline weight by outputs too."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from attnd import errors
from attnd._data import _tensors
from attnd._data._payload import Payload, Result, add_times, describe_product
from attnd._split._batch import runs
from attnd._state._weights import WeightHandle, weight_form
from attnd._transport._connection import Limits
from attnd.v1 import attnd_pb2 as pb


@dataclass(frozen=True)
class ProjectionInputs:
    """A projection, or a block of one."""

    x: Any  # [tokens, inputs]
    weight: Any  # A tensor or a WeightHandle.
    bias: Any

    @staticmethod
    def of(x: Any, weight: Any, bias: Any) -> "ProjectionInputs":
        """Flattens x's leading dimensions."""
        if not isinstance(weight, WeightHandle):
            inputs = weight_form(weight, bias).shape[1]
        elif weight.spec.table:
            raise errors.InvalidArgument("weight is a table, but must come from upload_weight")
        elif bias is not None:
            raise errors.InvalidArgument("bias is given, but a resident weight has its own or none")
        else:
            inputs = weight.spec.shape[1]
        shape = _tensors.signature(x)[1]
        if not shape or shape[-1] != inputs:
            raise errors.InvalidArgument(
                f"x has shape {list(shape)}, but must end with the weight's {inputs} inputs"
            )
        return ProjectionInputs(x.reshape(math.prod(shape[:-1]), inputs), weight, bias)

    @property
    def resident(self) -> bool:
        return isinstance(self.weight, WeightHandle)

    def tensors(self) -> dict[str, Any]:
        tensors = {"x": self.x} | ({} if self.resident else {"inline_weight": self.weight})
        return tensors | ({} if self.bias is None else {"bias": self.bias})

    def payload(self) -> Payload:
        outputs = (self.weight.spec if self.resident else self.weight).shape[0]
        return describe_product(pb.ProjectRequest, self.tensors(), outputs)

    def block(self, tokens: slice, outputs: slice) -> "ProjectionInputs":
        weight = self.weight if self.resident else self.weight[outputs]
        return ProjectionInputs(
            self.x[tokens], weight, None if self.bias is None else self.bias[outputs]
        )


Send = Callable[[ProjectionInputs], Awaitable[Result[Any]]]


async def project(whole: ProjectionInputs, limits: Limits, send: Send) -> Result[Any]:
    """An inline weight that leaves no room for all of x gets half of each message."""
    payload = whole.payload()
    y = payload.outputs["out"]
    tokens, outputs = y.shape
    # A CPU counts x in f32, and two pointers a token, against the queue. They get a message's room.
    most_widened = max(limits.bytes // (4 * whole.x.shape[1] + 16), 1)
    if payload.size <= limits.bytes and tokens <= most_widened:
        return await send(whole)
    most_outputs, left = outputs, limits.bytes
    if row := payload.row_bytes("inline_weight", "bias"):
        share = max(limits.bytes // 2, limits.bytes - payload.inputs["x"].size)
        most_outputs = min(max(share // row, 1), outputs)
        left -= most_outputs * row
    answer = y.reshaped(most_outputs).size
    most_tokens = min(left // payload.row_bytes("x"), limits.bytes // answer, most_widened)

    result = Result(y.empty(), None, pb.Execution())
    for rows in runs(tokens, most_tokens):
        for columns in runs(outputs, most_outputs):
            part = await send(whole.block(rows, columns))
            _tensors.assign(result.out[rows, columns], part.out)
            add_times(result.execution, part.execution)
    return result
