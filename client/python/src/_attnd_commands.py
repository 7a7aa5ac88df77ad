"""The wheel's commands. Each becomes its program, so signals and the exit status are the program's.

This module lies outside the package, so that a command does not wait for NumPy to load.
"""

import os
import signal
import sys
from typing import NoReturn


def _become(name: str) -> NoReturn:
    # Python ignores these two, and a program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    program = os.path.join(os.path.dirname(__file__), "attnd", "bin", name)
    os.execv(program, [name, *sys.argv[1:]])


def attnd() -> NoReturn:
    # The system's hwloc plugins, which the server never needs, would load a second hwloc.
    os.environ.setdefault("HWLOC_PLUGINS_PATH", "")
    _become("attnd")


def attnctl() -> NoReturn:
    _become("attnctl")
