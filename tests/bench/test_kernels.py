"""The kernels' benchmarks: their rooflines, their checks and their choice of a peer, on the CPU."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from bench.kernels import serving
from bench.kernels.serving_shapes import SWEEP_BANDWIDTH, Case, Sweep, even
from bench.lib.batch import Batch, Lists
from bench.lib.bridge import Device
from bench.lib.cache import Pool
from bench.lib.harness import Failure, K
from bench.lib.selection import Selection
from bench.peers import contest

MIXED = Case("mixed", 6, 2, queries=(1, 20, 3), keys=(50, 90, 3), dim=64)
LATENT = replace(MIXED, kv_heads=1, dim=576, value_dim=512)


@pytest.fixture(scope="module")
def device():
    return Device("cpu", 1)


def batch_of(case):
    return Batch(case.shape(), "cpu", case.variant(), Pool("cpu"))


@pytest.mark.parametrize("window", [0, 1, 17, 60, 1000])
def test_the_roofline_counts_only_what_is_visible(window):
    pairs = seen = 0
    for queries, keys in zip(MIXED.queries, MIXED.keys, strict=True):
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        visible = (behind >= 0) & (behind < (window or keys))
        pairs += int(visible.sum())
        seen += int(visible.any(0).sum())
    case = replace(MIXED, window=window)
    assert case.flops() == 4 * 64 * 6 * pairs
    assert case.least_bytes() == 2 * 2 * 64 * (2 * seen + 6 * 24)


def test_a_latent_cache_is_read_once_in_its_own_type():
    case = replace(even("MLA", 2, 16, 1, 1, K), dim=576, value_dim=512, kv_dtype="fp8")
    assert case.least_bytes() == 2 * K * 576 + 2 * 16 * (576 + 512) * 2
    assert case.roofline(1e9) == case.least_bytes() / 1e9
    assert case.roofline(1e20) == 2 * (576 + 512) * 16 * 2 * K / 800e12


def test_a_seed_gives_the_same_serving_shapes():
    cases = Sweep(0).draw(200)
    assert cases[:50] == Sweep(0).draw(50) != Sweep(1).draw(50)
    assert min(case.roofline(SWEEP_BANDWIDTH) for case in cases) >= 20e-6
    assert {5, 6, 7, 16} <= {case.heads // case.kv_heads for case in cases}
    for case in cases:
        assert all(0 < q <= k for q, k in zip(case.queries, case.keys, strict=True))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"window": 17, "sinks": True},
        {"page_size": 0, "causal": False},
        {"page_size": 1, "dtype": "f32"},
        {"kv_heads": 1, "dim": 576, "value_dim": 512, "kv_dtype": "fp8"},
    ],
)
def test_a_mixed_batch_runs_and_a_wrong_sequence_is_caught(device, changes):
    batch = batch_of(replace(MIXED, **changes))
    device.plan(batch)()
    batch.check()
    batch.out[0] *= 1.05
    with pytest.raises(Failure, match="is wrong"):
        batch.check()


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (MIXED, {"lists": Lists(8)}),
        (MIXED, {"lists": Lists(2, block=16, heads=2, rising=True)}),
        (MIXED, {"bias": True}),
        (MIXED, {"kv_dtype": "fp8", "scaling": "token"}),
        (LATENT, {"kv_dtype": "fp8", "scaling": "record", "lists": Lists(8)}),
    ],
)
def test_the_check_sees_lists_bias_and_scales(device, case, changes):
    torch.manual_seed(0)
    batch = Batch(case.shape(), "cpu", replace(case.variant(), **changes))
    device.plan(batch)()
    batch.check()
    options = batch.indices, batch.bias, batch.key_cache.scales
    next(option for option in options if option is not None).zero_()
    with pytest.raises(Failure, match="is wrong"):
        batch.check()


@pytest.mark.parametrize("form", [{"count": 8}, {"count": 3, "block": 8, "local_blocks": 1}])
def test_select_runs_and_a_weak_choice_is_caught(device, form):
    torch.manual_seed(0)
    case = replace(MIXED, kv_heads=1, value_dim=64, kv_dtype="fp8")
    batch = Batch(case.shape(), "cpu", replace(case.variant(), scaling="token"))
    selection = Selection(batch, **form)
    device.plan_select(selection)()
    selection.check()
    selection.indices[0] = torch.arange(selection.count)
    with pytest.raises(Failure, match="is wrong"):
        selection.check()


def test_a_named_kernel_takes_the_whole_batch(device):
    assert device.plan(batch_of(MIXED), kernel="cpu-portable")() == "cpu-portable"
    with pytest.raises(Failure, match="must be one of"):
        device.plan(batch_of(MIXED), kernel="none")


def test_a_failed_shape_does_not_end_its_table(monkeypatch, tmp_path):
    def check(batch):
        if batch.shape.dim == 32:
            raise Failure("planted")
        return 0.0

    monkeypatch.setattr(Batch, "check", check)
    monkeypatch.setattr(serving, "SHAPES", [replace(MIXED, dim=32), MIXED])
    monkeypatch.setattr(serving, "copy_bandwidth", lambda _: 1e9)
    monkeypatch.setattr(serving, "ballast_for", lambda _: torch.ones(1))
    saved = tmp_path / "rows.json"
    monkeypatch.setattr(sys, "argv", ["", "--device=cpu", "--table=shapes", f"--json={saved}"])
    with pytest.raises(SystemExit, match="1 of the shapes failed"):
        serving.main()
    failed, timed = json.loads(saved.read_text())["shapes"]
    assert (failed["failure"], failed["share"]) == ("planted", None)
    assert timed["case"]["queries"] == [1, 20, 3]
    assert timed["share"] == timed["roofline_us"] / timed["us"]


def test_a_peer_gets_its_fastest_setting_that_is_right(device, monkeypatch):
    batch = batch_of(even("prefill", 2, 4, 2, 20, 20))
    ours = device.plan(batch)
    ours()
    seconds = {ours: 4.0}

    def setting(time, factor):
        def attend():
            return batch.out * factor

        seconds[attend] = time
        return lambda: attend

    def refuse():
        raise RuntimeError("unsupported")

    offer = {"slow": setting(3, 1), "no": refuse, "wrong": setting(1, 2), "fast": setting(2, 1)}
    monkeypatch.setattr(contest, "pytorch", SimpleNamespace(settings=lambda _: offer))
    monkeypatch.setattr(contest, "medians", lambda _, calls, *__: [seconds[c] for c in calls])
    outcome = contest.Contest("cpu").run(batch, ours, turns=3)
    assert (outcome.settings, outcome.ratio) == ({"PyTorch": "fast"}, 0.5)
    assert not outcome.among_paged().fastest
