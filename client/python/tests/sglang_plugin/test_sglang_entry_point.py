"""The entry point where SGLang cannot be imported, so these need none."""

import sys

import pytest

import attnd.sglang


@pytest.fixture(autouse=True)
def no_sglang(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "sglang.srt.arg_groups.choices", None)
    monkeypatch.delitem(sys.modules, "attnd.sglang._hooks", raising=False)


def test_it_is_off_without_a_server(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("ATTND_SGLANG_SERVER", " ")
    attnd.sglang.register()
    assert "attnd.sglang._hooks" not in sys.modules


def test_a_plugin_that_cannot_load_stops_sglang(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("ATTND_SGLANG_SERVER", "127.0.0.1:0")
    with pytest.raises(SystemExit, match=r"checked with SGLang 1\.0\.1, cannot be loaded"):
        attnd.sglang.register()
