"""Builds the binaries with CMake, and installs them into the package's folder."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from attnd_build.settings import ROOT, Settings

MODULE = "_core.abi3.so"
_HEADERS = Path(sysconfig.get_path("include"))


def build(folder: Path, settings: Settings) -> Path:
    options = [
        "-DATTND_WHEEL=ON",
        "-DATTND_PYTHON=ON",
        "-DATTND_UNITY=ON",
        f"-DATTND_WITH_SERVER={'ON' if settings.server else 'OFF'}",
        f"-DATTND_TILE_TOOLS={ROOT}/build/tools/tile/nvidia/cu13",
        f"-DPython3_EXECUTABLE={sys.executable}",
        f"-DPython3_INCLUDE_DIR={_HEADERS}",
        *shlex.split(os.environ.get("CMAKE_ARGS", "")),
    ]
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    make = ["cmake", "--build", str(folder), "--parallel", jobs]
    try:
        subprocess.check_call(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options])
        # A header that only the module needs is then missed before the long part.
        subprocess.check_call([*make, "--target", "attnd_python"])
        subprocess.check_call(make)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        # Packages are looked at only now, since the user may have the libraries from elsewhere.
        raise SystemExit(_explain(error, settings)) from None
    return folder


def install(folder: Path, package: Path, settings: Settings) -> None:
    command = ["cmake", "--install", str(folder), "--prefix", str(package), "--strip"]
    components = {"python": MODULE} | ({"server": "bin/attnd"} if settings.server else {})
    for component, file in components.items():
        status = subprocess.call([*command, "--component", component])
        # A component that the build was configured without installs nothing, and succeeds.
        if status != 0 or not (package / file).exists():
            raise SystemExit(
                f"{folder} is not a finished build of the {component} component. "
                "scripts/wheel builds all that a wheel needs."
            )


def _explain(error: Exception, settings: Settings) -> str:
    packages = settings.debian_packages("tools", "libraries")
    if (_HEADERS / "Python.h").exists():
        packages.remove("python3-dev")
    if not shutil.which("dpkg-query"):
        return f"{error}\nattnd needs what these Debian packages hold: {' '.join(packages)}"
    query = ["dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n", *packages]
    known = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    missing = [package for package in packages if f"{package} installed" not in known]
    if not missing:
        return str(error)
    return (
        "attnd could not be built, and system packages are missing. "
        "As root, after `apt-get update`, run:\n"
        f"  apt-get install --no-install-recommends {' '.join(missing)}"
    )
