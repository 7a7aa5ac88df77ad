"""Checks the machine code of the SDOT kernels' inner loops, and can model their cycles."""

import argparse
import re
import subprocess
from collections.abc import Iterator

# For each form's rows, the products and the loads of one turn.
EXPECTED = {6: (24, 10), 5: (20, 9)}
PRODUCTS = ("Score", "Accumulate", "AddProduct")
TURNS = 1000

Code = dict[int, str]  # Instructions by address.


def functions(objdump: str, binary: str) -> dict[str, Code]:
    command = [objdump, "--disassemble", "--demangle", "--no-show-raw-insn", binary]
    found: dict[str, Code] = {}
    code: Code = {}
    for line in subprocess.check_output(command, text=True).splitlines():
        if name := re.fullmatch(r"[0-9a-f]+ <(.*)>:", line):
            code = found.setdefault(name[1], {})
        elif instruction := re.fullmatch(r"\s*([0-9a-f]+):\s+([^<]*).*", line):
            code[int(instruction[1], 16)] = " ".join(instruction[2].split())
    return found


def innermost_loops(code: Code) -> Iterator[list[str]]:
    """Those with no branch but the one that closes them, which is left out."""
    branch = re.compile(r"(?:b|b\.\w+|[ct]bn?z) (?:.*, )?(?:0x)?([0-9a-f]+)")
    for address, instruction in code.items():
        if (closing := branch.fullmatch(instruction)) and int(closing[1], 16) < address:
            body = [code[at] for at in code if int(closing[1], 16) <= at < address]
            if not any(map(branch.fullmatch, body)):
                yield body


def checked_loop(code: Code, rows: int) -> list[str]:
    """Returns a function's loop of products, or raises ValueError with what is wrong."""
    loops = [body for body in innermost_loops(code) if any("sdot" in line for line in body)]
    if len(loops) != 1:
        raise ValueError(f"it has {len(loops)} loops with SDOT")
    body = loops[0]
    products = sum(line.startswith("sdot") for line in body)
    loads = sum(line.startswith("ld") for line in body)
    if (products, loads) != EXPECTED[rows]:
        raise ValueError(f"its loop has {products} SDOTs and {loads} loads")
    allowed = re.compile(r"(sdot [^\[]*|ld1r?w .*|(add|subs?|cmp) [xw].*)")
    if others := [line for line in body if not allowed.fullmatch(line)]:
        raise ValueError(f"its loop also has {others}")
    # Each of a tile's sums is stored once.
    stores = [line for line in code.values() if re.match(r"st\w+ {?z", line)]
    if len(stores) != products:
        raise ValueError(f"it stores {len(stores)} vectors for {products} sums, so it spills")
    return body


def modelled_cycles(mca: str, body: list[str]) -> float:
    command = [mca, "-mtriple=aarch64", "-mcpu=a64fx", f"-iterations={TURNS}"]
    source = "\n".join(["turn:", *body, "b.ne turn", ""])
    report = subprocess.check_output(command, input=source, text=True)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / TURNS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="libattnd_cpu.a, or an attnd with its symbols, for AArch64")
    parser.add_argument("--objdump", default="aarch64-linux-gnu-objdump")
    parser.add_argument("--mca", help="llvm-mca, to model each loop's cycles")
    options = parser.parse_args()
    every = functions(options.objdump, options.binary)
    for rows, (products, loads) in EXPECTED.items():
        for product in PRODUCTS:
            label = f"{rows} rows, {product}"
            named = [
                every[name] for name in every if re.search(rf"Sdot<{rows}> ?>::{product}\(", name)
            ]
            if len(named) != 1:
                raise SystemExit(f"{label}: {len(named)} functions have that name")
            try:
                body = checked_loop(named[0], rows)
            except ValueError as error:
                raise SystemExit(f"{label}: {error}") from error
            line = f"{label}: {products} SDOTs, {loads} loads, no spills"
            if options.mca:
                line += f", {modelled_cycles(options.mca, body):.1f} cycles (modelled)"
            print(line)


if __name__ == "__main__":
    main()
