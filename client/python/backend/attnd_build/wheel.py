"""Turns an unpacked wheel that has binaries in it into one that needs no system library of ours."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from attnd_build.settings import ROOT, Settings


def unpack(wheel: Path, folder: Path) -> Path:
    _run("wheel", "unpack", "--dest", folder, wheel)
    (tree,) = folder.iterdir()
    return tree


def pack(tree: Path, folder: Path) -> Path:
    """The wheel's name comes from its tags."""
    packed = tree.with_name("packed")
    packed.mkdir()
    _run("wheel", "pack", "--dest-dir", packed, tree)
    (wheel,) = packed.iterdir()
    return Path(shutil.move(wheel, folder / wheel.name))


def declare_binaries(tree: Path) -> None:
    """Tags the wheel for this platform, and gives each of its programs a command."""
    tag = "cp311-abi3-" + sysconfig.get_platform().replace("-", "_")
    (_info(tree) / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: attnd_build\nRoot-Is-Purelib: false\nTag: {tag}\n"
    )
    with (_info(tree) / "entry_points.txt").open("a") as entry_points:
        entry_points.write("\n[console_scripts]\n")
        for program in sorted((tree / "attnd/bin").iterdir()):
            entry_points.write(f"{program.name} = _attnd_commands:{program.name}\n")


def vendor_libraries(tree: Path, folder: Path) -> Path:
    """Gives a new tree, with copies of the shared libraries under names that no one else loads."""
    # The AMD module goes on using the machine's ROCm. NVIDIA's libraries are loaded at run time.
    options = "--exclude", "libamdhip64.so*", "--zip-compression-level", "0"
    _run("auditwheel", "repair", *options, "--wheel-dir", folder, pack(tree, tree.parent))
    (repaired,) = folder.iterdir()
    tree = unpack(repaired, folder / "unpacked")
    amd = tree / "attnd/lib/attnd/libattnd_hip.so"
    if amd.exists():  # auditwheel drops the paths that lead out of the wheel.
        rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
        subprocess.check_call(["patchelf", "--force-rpath", "--add-rpath", rocm, amd])
    return tree


def add_licenses(tree: Path, settings: Settings) -> None:
    """attnd's own, and Debian's notices for the libraries that were compiled in or copied."""
    licenses = _info(tree) / "licenses"
    licenses.mkdir()
    shutil.copy(ROOT / "LICENSE", licenses)
    packages = settings.debian_packages("libraries")
    for bill in _info(tree).glob("sboms/*.json"):
        packages += [component["name"] for component in json.loads(bill.read_text())["components"]]
    for package in set(packages) - {"attnd"}:
        notice = Path("/usr/share/doc", package, "copyright")
        if notice.exists():
            shutil.copy(notice, licenses / package)


def _info(tree: Path) -> Path:
    (info,) = tree.glob("*.dist-info")
    return info


def _run(module: str, *arguments: str | Path) -> None:
    subprocess.check_call([sys.executable, "-m", module, *arguments])
