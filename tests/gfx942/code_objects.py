"""Checks what the compiler made of the AMD kernels, in the linked module, and prints a table."""

import argparse
import re
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Two types each: attention in three widths from three forms of cache, and four tiles.
FAST_KERNELS = {"Prefill": 18, "Decode": 18, "Project": 8}
MOST_LDS_BYTES = 64 << 10
LOADS_IN_A_STEP = 8  # A thread brings four chunks of each of two tiles.


@dataclass
class Instruction:
    name: str
    operands: str
    successors: list[int]


@dataclass
class Kernel:
    name: str
    metadata: dict[str, str]
    code: list[Instruction]


def code_objects(module: bytes) -> Iterator[bytes]:
    """The module has one offload bundle for each source file."""
    for bundle in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", module):
        (count,) = struct.unpack_from("<Q", module, bundle.end())
        at = bundle.end() + 8
        for _ in range(count):
            offset, size, length = struct.unpack_from("<3Q", module, at)
            at += 24 + length
            if module[at - length : at].endswith(b"gfx942"):
                yield module[bundle.start() + offset :][:size]


def parse_code(listing: str) -> list[Instruction]:
    rows = re.findall(r"^\t(\S+)(.*?)// (\w+):[^<\n]*(?:<\S+\+0x(\w+)>)?", listing, re.MULTILINE)
    start = int(rows[0][2], 16)
    index_of = {int(row[2], 16) - start: index for index, row in enumerate(rows)}
    code = []
    for index, (name, operands, _, target) in enumerate(rows):
        successors = [] if name in ("s_branch", "s_endpgm") else [index + 1]
        if "branch" in name:
            successors.append(index_of[int(target, 16)])
        code.append(Instruction(name, operands, successors))
    return code


def read_kernels(code_object: bytes, tools: Path) -> Iterator[Kernel]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(code_object)
        file.flush()
        notes = subprocess.check_output([tools / "llvm-readelf", "--notes", file.name], text=True)
        listing = subprocess.check_output([tools / "llvm-objdump", "-d", file.name], text=True)
    parts = re.split(r"^\w+ <(\S+)>:$", listing, flags=re.MULTILINE)
    listings = dict(zip(parts[1::2], parts[2::2], strict=True))
    for entry in re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]:
        metadata = dict(re.findall(r"^ {4}\.(\w+): +(\S+)", entry, re.MULTILINE))
        symbol = metadata["name"]
        name = subprocess.check_output([tools / "llvm-cxxfilt", "-p", symbol], text=True)
        name = re.sub(r"(\w+|\(anonymous namespace\))::", "", name.strip())
        yield Kernel(name, metadata, parse_code(listings[symbol]))


def reachable(start: int, edges: list[list[int]]) -> set[int]:
    found: set[int] = set()
    waiting = list(edges[start])
    while waiting:
        if (index := waiting.pop()) not in found:
            found.add(index)
            waiting += edges[index]
    return found


def main_loop(code: list[Instruction]) -> list[int]:
    """The instructions that lie on a cycle through a barrier."""
    forward = [instruction.successors for instruction in code] + [[]]
    backward: list[list[int]] = [[] for _ in forward]
    for index, successors in enumerate(forward):
        for successor in successors:
            backward[successor].append(index)
    loop: set[int] = set()
    for index, instruction in enumerate(code):
        if instruction.name == "s_barrier" and index not in loop:
            loop |= reachable(index, forward) & reachable(index, backward)
    return sorted(loop)


def loads_in_flight(code: list[Instruction]) -> dict[int, int]:
    """At each instruction, the fewest loads that any path has issued and not yet waited for.

    Paths that read a byte of a mask are left out: that is rare, and waits for everything.
    """
    fewest: dict[int, int] = {}
    waiting = [(0, 0)]
    while waiting:
        index, count = waiting.pop()
        if index == len(code) or fewest.get(index, count + 1) <= count:
            continue
        fewest[index] = count
        instruction = code[index]
        if instruction.name == "global_load_ubyte":
            continue
        if instruction.name.startswith("global_load"):
            count += 1
        elif wait := re.search(r"vmcnt\((\d+)\)", instruction.operands):
            count = min(count, int(wait[1]))
        waiting += [(successor, count) for successor in instruction.successors]
    return fewest


def check(kernel: Kernel, is_fast: bool) -> Iterator[str]:
    """Prints the kernel's row, and yields what is wrong with it."""
    code, metadata = kernel.code, kernel.metadata
    lds = int(metadata["group_segment_fixed_size"])
    spills = int(metadata["vgpr_spill_count"]) + int(metadata["sgpr_spill_count"])
    scratch = int(metadata["private_segment_fixed_size"])
    loop = main_loop(code)
    products = [index for index in loop if code[index].name.startswith("v_mfma")]
    in_flight = loads_in_flight(code)
    ahead = min((in_flight.get(index, 0) for index in products), default=0)
    row = (metadata["vgpr_count"], spills, scratch, lds, len(products), ahead)
    print(f"{kernel.name:42}", *(f"{value:>9}" for value in row))

    if metadata["wavefront_size"] != "64":
        yield f"has waves of {metadata['wavefront_size']} lanes"
    if lds > MOST_LDS_BYTES:
        yield f"takes {lds} bytes of LDS"
    if not is_fast:
        return
    if spills or scratch:
        yield f"spills {spills} registers, and takes {scratch} bytes of scratch memory"
    if not products:
        yield "has no v_mfma in its main loop"
    if ahead < LOADS_IN_A_STEP:
        yield f"multiplies with only {ahead} of the next step's {LOADS_IN_A_STEP} loads in flight"
    # The harness counts bank conflicts in the source's accesses, so those must be the ones made.
    accesses = {code[index].name for index in loop if re.match("ds_|flat_", code[index].name)}
    if accesses - {"ds_bpermute_b32"} != {"ds_read_b128", "ds_write_b128"}:
        yield f"reaches LDS with {sorted(accesses)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path, help="libattnd_hip.so")
    parser.add_argument("tools", type=Path, help="the folder of the compiler's llvm-objdump")
    arguments = parser.parse_args()
    columns = ("registers", "spills", "scratch", "LDS", "v_mfma", "in flight")
    print(f"{'kernel':42}", *(f"{column:>9}" for column in columns))
    faults = []
    found: Counter[str] = Counter()
    for code_object in code_objects(arguments.module.read_bytes()):
        for kernel in read_kernels(code_object, arguments.tools):
            family = kernel.name.split("<")[0]
            found[family] += 1
            faults += [f"{kernel.name} {fault}" for fault in check(kernel, family in FAST_KERNELS)]
    for family, count in FAST_KERNELS.items():
        if found[family] != count:
            faults.append(f"the module has {found[family]} forms of {family}, and not {count}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
