"""Checks that no source folder is crowded, and that no folders include each other in a circle."""

import re
import subprocess
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

MOST_UNITS = 16  # A source and its header are one.
SOURCES = ("*.h", "*.cc", "*.cu", "*.cuh", "*.hip", "*.py")


def crowded(files: list[Path]) -> list[str]:
    units: dict[Path, set[str]] = defaultdict(set)
    for file in files:
        units[file.parent].add(file.stem)
    return [
        f"{folder} has {len(stems)} units, but may have {MOST_UNITS}"
        for folder, stems in sorted(units.items())
        if len(stems) > MOST_UNITS
    ]


def siblings(user: Path, used: Path) -> tuple[Path, Path]:
    """Where two different folders part. A folder's own files count as one more folder in it."""
    depth = 1
    while user.parts[:depth] == used.parts[:depth]:
        depth += 1
    return Path(*user.parts[:depth]), Path(*used.parts[:depth])


def circles(files: list[Path]) -> list[str]:
    known = set(files)
    uses: dict[Path, set[Path]] = defaultdict(set)
    for file in files:
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            if Path(name) in known and Path(name).parent != file.parent:
                user, used = siblings(file.parent / "*", Path(name).parent / "*")
                uses[user].add(used)
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        return ["includes go in a circle: " + " <- ".join(map(str, error.args[1]))]
    return []


if __name__ == "__main__":
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *SOURCES]
    names = subprocess.check_output(listing, text=True).splitlines()
    sources = [Path(name) for name in names if Path(name).exists()]
    sys.exit("\n".join(crowded(sources) + circles(sources)) or None)
