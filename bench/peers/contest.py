"""Finds each peer's best setting for a batch, and times those turn by turn with attnd."""

import importlib
import statistics
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType

from bench.lib.batch import Batch
from bench.lib.harness import Failure
from bench.lib.timing import Call, medians
from bench.peers import pytorch
from bench.peers.inputs import Attend

GPU_PEERS = {
    "FlashAttention-3": "flash_attention",
    "FlashInfer": "flash_infer",
    "FlashMLA": "flash_mla",
}


@dataclass(frozen=True)
class Outcome:
    ours: float  # In seconds.
    theirs: dict[str, float]  # Of each peer that took the batch, with its best setting.
    settings: dict[str, str]

    @property
    def fastest(self) -> str:
        """Empty if no peer took the batch."""
        return min(self.theirs, key=self.theirs.__getitem__, default="")

    @property
    def ratio(self) -> float:
        return self.theirs[self.fastest] / self.ours

    def among_paged(self) -> "Outcome":
        """Leaves out PyTorch, which reads a contiguous copy of the pages."""
        paged = {peer: seconds for peer, seconds in self.theirs.items() if peer != "PyTorch"}
        return replace(self, theirs=paged)


def print_summary(outcomes: Sequence[Outcome], against: str = "the fastest peer") -> None:
    ratios = [outcome.ratio for outcome in outcomes if outcome.fastest]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"against {against}: geometric mean {mean:.3f}, minimum {min(ratios):.3f}")


class Contest:
    """Holds the peers that can be imported. They take even prefills, and paged decode steps."""

    def __init__(self, device: str, peers: Sequence[str] = ("PyTorch", *GPU_PEERS)) -> None:
        self._device = device
        self._peers: dict[str, ModuleType] = {"PyTorch": pytorch} if "PyTorch" in peers else {}
        for name in peers:
            if device == "cpu" or name not in GPU_PEERS:
                continue
            try:
                self._peers[name] = importlib.import_module(f"bench.peers.{GPU_PEERS[name]}")
            except ImportError as error:
                print(f"without {name}: {error}")

    def columns(self) -> list[str]:
        return [*(f"{name} µs" for name in self._peers), "Fastest peer", "Ratio"]

    def cells(self, outcome: Outcome) -> list[str]:
        if not outcome.fastest:
            return [""] * len(self.columns())
        theirs = outcome.theirs
        times = (f"{theirs[name] * 1e6:.1f}" if name in theirs else "" for name in self._peers)
        winner = f"{outcome.fastest} ({outcome.settings[outcome.fastest]})"
        return [*times, winner, f"{outcome.ratio:.2f}"]

    def _entries(self, peer: str, batch: Batch) -> dict[str, Attend]:
        """The settings that take the batch, and whose results are right."""
        entries = {}
        refusals = set()
        for setting, prepare in self._peers[peer].settings(batch).items():
            try:
                attend = prepare()
                batch.check(attend())
                entries[setting] = attend
            except (Failure, Exception) as error:  # Each library refuses in its own way.
                refusals.add(str(error).strip().partition("\n")[0][:200])
        if refusals and not entries:
            print(f"{peer} is left out: {'; '.join(sorted(refusals))}", file=sys.stderr)
        return entries

    def run(self, batch: Batch, ours: Call, turns: int, before: Call = lambda: None) -> Outcome:
        """Chooses the settings in a separate run, so that no time is the best of several."""
        with warnings.catch_warnings(action="ignore"):
            entries = [
                (peer, *entry)
                for peer in self._peers
                for entry in self._entries(peer, batch).items()
            ]
            if len(entries) > len({peer for peer, *_ in entries}):
                trial = medians(self._device, [e[2] for e in entries], max(3, turns // 5), before)
                entries = [entries[i] for i in sorted(range(len(trial)), key=trial.__getitem__)]
            best: dict[str, tuple[str, Attend]] = {}
            for peer, setting, attend in entries:
                best.setdefault(peer, (setting, attend))
            chosen = {peer: best[peer] for peer in self._peers if peer in best}
            calls = [ours, *(attend for _, attend in chosen.values())]
            seconds, *theirs = medians(self._device, calls, turns, before)
        settings = {peer: setting for peer, (setting, _) in chosen.items()}
        return Outcome(seconds, dict(zip(chosen, theirs, strict=True)), settings)
