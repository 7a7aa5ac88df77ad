"""vLLM's forward passes as steps of channels. It needs no vLLM.

vLLM describes a batch for each group of like layers, and does not say when a pass begins or ends.
So each group has a channel, whose step runs from the group's first layer to its last.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import attnd
from attnd.torch import Stepper

#: By the name of each of a group's layers. Those that share K and V are one layer of the pool.
Options = dict[str, attnd.AttentionOptions]


@dataclass(eq=False)
class Pass:
    """A group's part of a forward pass."""

    group: "Group"
    batch: attnd.Batch
    rows: int  # Without those that pad a batch to a captured size.
    options: Options


class Passes:
    """All the passes of one rank."""

    def __init__(self, pool: attnd.Pool, device: torch.device) -> None:
        self.pool, self.device = pool, device
        #: Of the CUDA graph that is being captured.
        self.capture: Capture | None = None
        self._steppers: list[Stepper] = []

    def new_stepper(self) -> Stepper:
        self._steppers.append(Stepper(self.pool, self.device))
        return self._steppers[-1]

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """Leaves no step open after its block, and raises the error of any."""
        try:
            yield
            self.end()
        except BaseException:
            for stepper in self._steppers:
                with contextlib.suppress(attnd.Error):
                    stepper.abandon()
            raise

    def end(self) -> None:
        for stepper in self._steppers:
            stepper.end()


class Group:
    """The layers that one batch describes. `row_bytes` is a token's q, k, v and output."""

    def __init__(self, passes: Passes, row_bytes: int) -> None:
        self._passes, self._row_bytes = passes, row_bytes
        self._described: Pass | None = None  # And not yet run.
        self._running: Pass | None = None
        self._layers_left: set[str] = set()
        self._reserved_rows = 0

    @functools.cached_property
    def stepper(self) -> Stepper:
        return self._passes.new_stepper()

    def describe(self, batch: attnd.Batch, rows: int, options: Options) -> Pass:
        self._described = Pass(self, batch, rows, options)
        return self._described

    def reserve(self, rows: int) -> None:
        """Call it before a capture, during which a channel can neither grow nor end a step."""
        self.stepper.end()
        if rows > self._reserved_rows and self._passes.device.type == "cuda":
            with self.stepper.recording("nothing", rows * self._row_bytes):
                self._reserved_rows = rows

    def attend(
        self,
        step: Pass,
        name: str,
        layer: int,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        out: Tensor,
    ) -> None:
        """After the group's last layer, it waits for the server and raises any error."""
        stepper = self.stepper
        stepper.options[layer] = step.options[name]
        self._described = None
        if self._passes.capture is not None:
            self._passes.capture.record(step)
            stepper.attend(layer, q, k, v, out)
            return
        # A draft model runs only some of a group's layers, and may run them again.
        if not (stepper.is_open and step is self._running and name in self._layers_left):
            stepper.end()
            stepper.begin(step.batch, step.rows, layer_bytes=step.rows * self._row_bytes)
            self._running, self._layers_left = step, set(step.options)
        stepper.attend(layer, q, k, v, out)
        self._layers_left.remove(name)
        if not self._layers_left:
            stepper.end()

    def begin_replay(self, capture: "Capture", options: Options) -> None:
        step, self._described = self._described, None
        if step is None:  # An older batch would write over the pages of live requests.
            raise attnd.FailedPrecondition(
                "vLLM replayed a CUDA graph without describing its batch"
            )
        if step.options is not options and step.options != options:
            raise attnd.FailedPrecondition(
                "attention's sinks or causality have changed since its CUDA graph was captured: "
                "use cudagraph_mode=PIECEWISE"
            )
        self.stepper.end()
        self.stepper.begin(step.batch, step.rows, graph=capture)


class Capture:
    """The layers in one CUDA graph. It lasts from the start of the capture."""

    def __init__(self, passes: Passes) -> None:
        self._passes, passes.capture = passes, self
        self._options: dict[Group, Options] = {}
        self._recordings = contextlib.ExitStack()

    def __bool__(self) -> bool:
        """Whether it has any layer."""
        return bool(self._options)

    def record(self, step: Pass) -> None:
        if step.group not in self._options:
            self._recordings.enter_context(step.group.stepper.recording(self))
            self._options[step.group] = step.options

    def finish(self) -> None:
        self._passes.capture = None
        self._recordings.close()

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Replay the graph in its block, whose end waits for the server and raises any error."""
        with self._passes.ending():
            for group, options in self._options.items():
                group.begin_replay(self, options)
            yield
