"""The build backend: hatchling's wheel, with what CMake builds and the libraries that it needs.

pip passes these as `--config-settings NAME=VALUE`:

    server=false      Leaves out the server and its GPU modules.
    build-dir=FOLDER  Takes the binaries from a finished build, and compiles nothing.
"""

import tempfile
from pathlib import Path
from typing import Any, NoReturn

import hatchling.build
from hatchling.build import get_requires_for_build_editable as get_requires_for_build_editable

from attnd_build import cmake, wheel
from attnd_build.settings import PACKAGE, ROOT, Settings


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return ["auditwheel>=6.5", "patchelf>=0.17.2", "wheel>=0.45"]


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = Settings.parse(config_settings or {})
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        build = settings.build_dir or cmake.build(work / "build", settings)
        tree = wheel.unpack(work / hatchling.build.build_wheel(temporary), work / "plain")
        cmake.install(build, tree / "attnd", settings)
        wheel.declare_binaries(tree)
        tree = wheel.vendor_libraries(tree, work / "vendored")
        wheel.add_licenses(tree, settings)
        return wheel.pack(tree, Path(wheel_directory)).name


def build_editable(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """It uses the module that scripts/build keeps in the checkout, and installs no commands."""
    if not (PACKAGE / "src/attnd" / cmake.MODULE).exists():
        raise SystemExit(
            f"An editable install uses the checkout's {cmake.MODULE}, which is not built yet. "
            f"Run this first:\n  {ROOT}/scripts/build attnd_python"
        )
    name: str = hatchling.build.build_editable(wheel_directory)
    return name


def build_sdist(sdist_directory: str, config_settings: dict[str, Any] | None = None) -> NoReturn:
    raise SystemExit("attnd has no sdist, as it needs the whole repository. Build a wheel instead.")
