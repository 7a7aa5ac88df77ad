"""Forward passes and CUDA graphs, driven in the order in which vLLM does. These need no vLLM."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import pytest
import torch
from servers import Server, serve
from support import CAUSAL, assert_close, group, reference, tokens

import attnd
from attnd.torch import Stepper
from attnd.vllm import _passes
from attnd.vllm._graphs import recorded_graphs
from attnd.vllm._passes import Group, Pass, Passes

DIM, PAGE, ROWS, LENGTH = 64, 4, 8, 16
WINDOWED = attnd.AttentionOptions(causal=True, window_left=3)
# Each layer of the model: its group, and its layer in the pool.
LAYERS = [(0, 0), (1, 0), (0, 1), (1, 1)]
OPTIONS = [dict.fromkeys("ac", WINDOWED), dict.fromkeys("bd", CAUSAL)]
NAMES = "abcd"


class Model:
    """One sequence through two groups of layers, whose tensors stay at their addresses."""

    def __init__(self, client: attnd.Client, device: str) -> None:
        self.pool = client.create_pool([group(2, dim=DIM)], "f32", owner="caller")
        self.passes = Passes(self.pool, torch.device(device))
        self.groups = [Group(self.passes, (4 + 2) * 2 * DIM * 4) for _ in OPTIONS]
        self.data = [[torch.from_numpy(t) for t in tokens(n, LENGTH, DIM)] for n in range(4)]
        self.tensors = [
            [torch.zeros(ROWS, heads, DIM, device=device) for heads in (4, 2, 2, 4)] for _ in LAYERS
        ]

    def describe(self, start: int, stop: int, options: Any = OPTIONS) -> list[Pass]:
        for data, tensors in zip(self.data, self.tensors, strict=True):
            for source, target in zip(data, tensors, strict=False):
                target[: stop - start] = source[start:stop]
        steps = []
        for index, each in enumerate(self.groups):
            table = 1 + index + 2 * torch.arange(LENGTH // PAGE)
            positions = torch.arange(start, stop)
            tables = attnd.Tables(
                torch.stack([table, 0 * table]), table[positions // PAGE] * PAGE + positions % PAGE
            )
            padded = [attnd.StepSequence(stop - start, keys=stop), attnd.StepSequence(0)]
            batch = self.pool.batch(padded, {0: tables})
            steps.append(each.describe(batch, stop - start, options[index]))
        return steps

    def forward(self, steps: list[Pass], layers: Any = (0, 1, 2, 3)) -> None:
        for number in layers:
            index, layer = LAYERS[number]
            self.groups[index].attend(steps[index], NAMES[number], layer, *self.tensors[number])

    def check(self, start: int, stop: int) -> None:
        for number, (q, k, v) in enumerate(self.data):
            options = OPTIONS[LAYERS[number][0]][NAMES[number]]
            expected, _ = reference(q[start:stop], k[:stop], v[:stop], options)
            assert_close(self.tensors[number][3][: stop - start], expected)

    def open_steps(self) -> int:
        return sum(each.stepper.is_open for each in self.groups)


@pytest.fixture
def model(client: attnd.Client) -> Model:
    return Model(client, "cpu")


def test_groups_share_layers_of_the_pool(model: Model) -> None:
    for start, stop in [(0, 7), (7, 8), (8, 11)]:
        model.forward(model.describe(start, stop))
        assert model.open_steps() == 0
        model.check(start, stop)


def test_layers_make_no_calls(server: Server) -> None:
    with attnd.Client(server.address) as client:
        model = Model(client, "cpu")
        model.forward(model.describe(0, 7))
        calls = server.calls()
        model.forward(model.describe(7, 8))
        assert server.calls() == calls


def test_a_pass_may_leave_out_layers_or_repeat_them(model: Model) -> None:
    steps = model.describe(0, 5)
    with model.passes.ending():
        model.forward(steps, [0, 1])
        assert model.open_steps() == 2
    assert model.open_steps() == 0
    with model.passes.ending():
        model.forward(steps, [2, 2, 3])
    model.forward(model.describe(5, 6))
    model.check(5, 6)


def test_an_exception_leaves_no_step_open(model: Model) -> None:
    with pytest.raises(ZeroDivisionError), model.passes.ending():
        model.forward(model.describe(0, 5), [0, 1])
        raise ZeroDivisionError
    assert model.open_steps() == 0
    model.forward(model.describe(0, 5))
    model.check(0, 5)


def test_a_server_that_dies_fails_the_pass(own_server: Server) -> None:
    with attnd.Client(own_server.address, reconnect_seconds=0) as client:
        model = Model(client, "cpu")
        steps = model.describe(0, 5)
        with pytest.raises(attnd.Unavailable), model.passes.ending():
            model.forward(steps, [0, 1])
            own_server.kill()
            model.forward(steps, [2, 3])


class HostGraph:
    """Stands in for a CUDA graph, so that the order of the plugin's calls is tested with no GPU."""

    capturing: ClassVar[list["HostGraph"]] = []

    def capture_begin(self) -> None:
        self.work: list[Callable[[], None]] = []
        self.capturing.append(self)

    def capture_end(self) -> None:
        self.capturing.remove(self)

    def replay(self) -> None:
        for work in self.work:
            work()


class HostStepper(Stepper):
    recorded: ClassVar[set[Any]] = set()

    @contextlib.contextmanager
    def recording(self, graph: Any, layer_bytes: int = 0) -> Iterator[None]:
        assert not self.is_open
        yield
        self.recorded.add((self, graph))

    def begin(self, batch: attnd.Batch, rows: int, *, graph: Any = None, **more: Any) -> None:
        assert graph is None or (self, graph) in self.recorded
        super().begin(batch, rows, **more)

    def attend(self, *layer: Any) -> None:
        work = functools.partial(super().attend, *layer)
        HostGraph.capturing[0].work.append(work) if HostGraph.capturing else work()


@pytest.fixture(params=["cpu", "cuda"])
def graphed(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Model]:
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", HostGraph)
        monkeypatch.setattr(_passes, "Stepper", HostStepper)
    elif not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    device = "cpu" if request.param == "cpu" else "cuda:0"
    with serve(device=device, regions=None) as server, attnd.Client(server.address) as client:
        yield Model(client, device)


def captured(model: Model, work: Callable[[], Any]) -> Any:
    with recorded_graphs(model.passes):
        graph = torch.cuda.CUDAGraph()
    if model.passes.device.type == "cuda":
        with torch.cuda.graph(graph):
            work()
    else:
        graph.capture_begin()
        work()
        graph.capture_end()
    return graph


def whole_pass(model: Model) -> Any:
    for each in model.groups:
        each.reserve(ROWS)
    steps = model.describe(0, ROWS)
    return captured(model, lambda: model.forward(steps))


def test_graphs_replay_new_batches_between_eager_passes(graphed: Model) -> None:
    plain = torch.cuda.CUDAGraph
    graphs = [whole_pass(graphed) for _ in range(2)]
    assert torch.cuda.CUDAGraph is plain
    turns = [(0, 6, None), (6, 7, 0), (7, 10, 1), (10, 11, 0), (11, 13, None), (13, 14, 1)]
    for start, stop, graph in turns:
        steps = graphed.describe(start, stop)
        graphed.forward(steps) if graph is None else graphs[graph].replay()
        assert graphed.open_steps() == 0
        graphed.check(start, stop)


def test_a_graph_between_layers_leaves_their_step_open(graphed: Model) -> None:
    steps, count = graphed.describe(0, 5), torch.zeros(1, device=graphed.passes.device)
    graphed.forward(steps, [0, 1])
    captured(graphed, lambda: count.add_(1)).replay()
    assert graphed.open_steps() == 2
    graphed.forward(steps, [2, 3])
    graphed.check(0, 5)


def test_a_replay_needs_a_new_batch_with_the_same_options(graphed: Model) -> None:
    graph = whole_pass(graphed)
    with pytest.raises(attnd.FailedPrecondition, match="without describing its batch"):
        graph.replay()
    graphed.describe(0, 1, [OPTIONS[0], OPTIONS[0]])
    with pytest.raises(attnd.FailedPrecondition, match="cudagraph_mode=PIECEWISE"):
        graph.replay()
    assert graphed.open_steps() == 0


def test_a_replay_raises_the_servers_error(graphed: Model) -> None:
    graph = whole_pass(graphed)
    graphed.describe(0, 1)
    with attnd.Client(graphed.pool.address) as other:
        other.open_pool(graphed.pool.handle).delete()
    with pytest.raises(attnd.CacheLost):
        graph.replay()
