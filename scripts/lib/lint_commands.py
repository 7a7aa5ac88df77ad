"""Prints a build's compile_commands.json for clang-tidy, with a command for each source file.

A unity file gives way to those that it includes, which shows that each compiles alone.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ONLY_FOR_GCC = re.compile(r"-fno-(tree|sched)\S*|-Wno-subobject-linkage")


def for_each_source(entry: dict[str, str]) -> Iterator[dict[str, str]]:
    file = entry["file"]
    sources = [file]
    if Path(file).parent.name == "Unity":
        sources = re.findall(r'^#include "(.+)"', Path(file).read_text(), re.MULTILINE)
    command = ONLY_FOR_GCC.sub("", entry["command"])
    for source in sources:
        yield entry | {"file": source, "command": command.replace(file, source)}


if __name__ == "__main__":
    entries = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([each for entry in entries for each in for_each_source(entry)], indent=2))
