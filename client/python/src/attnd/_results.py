"""The tensors of a call that computes: checked, handed to the C++ client, and returned."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from attnd import _core, _tensors, errors
from attnd._tensors import F32, FLOATS, I32, Form, Signature, T, form_of, signature
from attnd.v1 import attnd_pb2 as pb

ATTENTION = "q", "k", "v"
FUSED = "hidden", "k", "v"
PROJECTION = "x", "weight", "bias"


class Lists(NamedTuple):
    """What a Select gives."""

    entries: int
    by_head: bool
    kept: bool


#: The first three arguments of `layout_of`.
Kind = tuple[tuple[str, ...], int | Lists, bool]


class Result(Generic[T]):
    """What a call gives, in the library, on the device and in the type of its first tensor.

    `out` is [tokens, Hq, Dv] for attention, and has the weight's outputs last for a projection or a
    fused step. For `select` it is the lists, in i32.
    """

    __slots__ = ("_execution", "_lse", "out")

    def __init__(self, out: T, lse: T | None, execution: bytes) -> None:
        self.out = out
        self._lse = lse
        self._execution = execution

    @property
    def execution(self) -> pb.Execution:
        """Names the kernel and says where the time went. For a split call, the times are sums."""
        return pb.Execution.FromString(self._execution)

    @property
    def lse(self) -> T:
        """[tokens, Hq] in f32: the natural logarithm of the softmax's denominator."""
        if self._lse is None:
            raise errors.FailedPrecondition(
                "only attend, and a step with want_lse=True, return lse"
            )
        return self._lse


@dataclass(frozen=True, slots=True)
class Layout:
    """The forms of a call's three inputs and two outputs. Those that it lacks are None."""

    q: Any
    k: Any
    v: Any
    out: Any
    lse: Any

    def export(self, q: Any, k: Any, v: Any, out: Any) -> tuple[tuple[Any, ...], Any, Any]:
        """Gives the C++ client's tensors, and the `out` and `lse` that it will write."""
        form = self.out
        if out is not None:
            self._check_out(out)
        if form and (out is None or not form.reachable(out)):
            out = form.empty()
        lse = self.lse and self.lse.empty()
        exported = (
            self.q and self.q.export(q),
            self.k and self.k.export(k),
            self.v and self.v.export(v),
            form and form.export(out),
            self.lse and self.lse.export(lse),
        )
        return exported, out, lse

    def result(self, written: Any, lse: Any, execution: bytes, out: Any = None) -> Result[Any]:
        """`out` is the caller's, if it gave one."""
        if self.out and self.out.foreign:
            written = written.to(self.out.device)
            lse = None if lse is None else lse.to(self.out.device)
        if out is None:
            return Result(written, lse, execution)
        if out is not written:
            _tensors.assign(out, written)
        elif self.out.device is not None and not out.is_inference():
            _tensors.torch().autograd.graph.increment_version(out)
        return Result(out, lse, execution)

    def _check_out(self, out: Any) -> None:
        if not (form := self.out):
            raise errors.InvalidArgument("out is given, but q is not")
        if signature(out) != (form.dtype, form.shape, form.device):
            raise errors.InvalidArgument(
                f"out is {out.dtype} {list(out.shape)}, but must be {form.dtype} "
                f"{list(form.shape)} and {form.place}"
            )
        if not _tensors.is_writable(out):
            raise errors.InvalidArgument("out is read-only, expanded or needs gradients")


def layout_of(
    names: tuple[str, ...], width: int | Lists, want_lse: bool, q: Any, k: Any, v: Any
) -> Layout:
    """Checks what Python relies on. A number for `width` is the last dimension of `out`."""
    return _layout(
        names,
        width,
        want_lse,
        None if q is None else signature(q),
        None if k is None else signature(k),
        None if v is None else signature(v),
    )


@functools.lru_cache(maxsize=256)
def _layout(
    names: tuple[str, ...], width: int | Lists, want_lse: bool, *given: Signature | None
) -> Layout:
    ranks = (3, 3, 3) if names is ATTENTION else (2, 2, 1)
    forms = {
        name: form_of(name, each, rank, FLOATS)
        for name, each, rank in zip(names, given, ranks, strict=True)
        if each is not None
    }
    for name, form in forms.items():
        first, leader = next(iter(forms.items()))
        if form.device != leader.device:
            raise errors.InvalidArgument(f"{name} is {form.place}, but {first} is {leader.place}")
    q, k, v = map(forms.get, names)
    if isinstance(width, Lists):
        if q is None:
            raise errors.InvalidArgument("select needs q")
        lists = q.reshaped(*q.shape[: 1 + width.by_head], width.entries).retyped(I32)
        return Layout(q, k, v, None if width.kept else lists, None)
    lse = q.reshaped(*q.shape[:2]).retyped(F32) if q and want_lse else None
    return Layout(q, k, v, q and q.reshaped(*q.shape[:-1], width), lse)


def weight_forms(weight: Any, bias: Any) -> list[Form]:
    """Checks that the two suit each other."""
    form = form_of("weight", signature(weight), 2, FLOATS)
    if 0 in form.shape:
        raise errors.InvalidArgument(
            f"weight has shape {list(form.shape)}, but must have at least one output and one input"
        )
    if bias is None:
        return [form]
    given = form_of("bias", signature(bias), 1, (form.type,))
    if given.shape != form.shape[:1]:
        raise errors.InvalidArgument(
            f"bias has {given.shape[0]} elements, but weight has {form.shape[0]} outputs"
        )
    return [form, given]


def merge(results: Iterable[Result[T]]) -> Result[T]:
    """Joins the results of the same queries on different ranges of keys.

    Sinks must have been given to one range only.
    """
    parts, executions = [], []
    for result in results:
        out = form_of("out", signature(result.out), 3, FLOATS)
        lse = form_of("lse", signature(result.lse), 2, (F32,))
        parts.append((None, None, None, out.export(result.out), lse.export(result.lse)))
        executions.append(result._execution)
    if not parts:
        raise errors.InvalidArgument("there are no results to merge")
    layout = Layout(None, None, None, out, lse)
    merged, *outputs = layout.export(None, None, None, None)
    return layout.result(outputs[0], outputs[1], _core.merge([*parts, merged], executions))
