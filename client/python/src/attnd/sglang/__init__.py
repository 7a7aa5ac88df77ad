"""The SGLang plugin. It does nothing unless $ATTND_SGLANG_SERVER names a server.

SGLang imports this module in every process, so it imports SGLang only once it is turned on.
"""

import importlib
import traceback

from attnd._ranks import targets_in

SERVER_VARIABLE = "ATTND_SGLANG_SERVER"
CHECKED_RELEASE = "1.0.1"


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    if not targets_in(SERVER_VARIABLE):
        return
    try:
        importlib.import_module("attnd.sglang._hooks").install()
    except Exception as error:
        # SGLang would log an Exception, and then serve from a local cache.
        traceback.print_exc()
        raise SystemExit(
            f"{SERVER_VARIABLE} is set, but attnd's plugin, which was checked with SGLang "
            f"{CHECKED_RELEASE}, cannot be loaded: {error}"
        ) from error
