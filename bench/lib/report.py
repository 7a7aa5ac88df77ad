"""Prints tables in Markdown, and verdicts."""

from collections.abc import Sequence

from bench.lib.harness import MIB


def print_row(cells: Sequence[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print_row(cells)
    print("|---" * len(cells) + "|")


def mib(size: float) -> str:
    return f"{size / MIB:.0f} MiB"


def conclude(verdicts: Sequence[tuple[bool, str]]) -> None:
    for passed, text in verdicts:
        print("ok  " if passed else "FAIL", text)
    if not all(passed for passed, _ in verdicts):
        raise SystemExit(1)
