"""The proto files against proto/released.binpb, the API that released clients were built on."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from servers import ROOT

PROTO = ROOT / "proto"
TUNE = "rpc Tune(TuneRequest) returns (TuneResponse);"

# The rule that must object, and the edit.
BREAKS = [
    ("FILE_SAME_PACKAGE", "package attnd.v1;", "package attnd.v2;"),
    ("SERVICE_NO_DELETE", "service Attnd {", "service Attention {"),
    ("RPC_NO_DELETE", TUNE, ""),
    ("RPC_SAME_REQUEST_TYPE", TUNE, TUNE.replace("TuneRequest", "Tuning")),
    ("RPC_SAME_RESPONSE_TYPE", TUNE, TUNE.replace("TuneResponse", "Tuning")),
    ("RPC_SAME_CLIENT_STREAMING", "(stream StepRequest)", "(StepRequest)"),
    ("RPC_SAME_SERVER_STREAMING", "(stream StepResponse)", "(StepResponse)"),
    ("MESSAGE_NO_DELETE", "CloseLeaseResponse", "LeaseClosed"),
    ("FIELD_NO_DELETE", "repeated float sinks = 8;", "reserved 8;"),
    ("FIELD_NO_DELETE", "float sinks = 8;", "float sinks = 800;"),
    ("FIELD_SAME_NAME", "float sinks = 8;", "float sink_logits = 8;"),
    ("FIELD_SAME_JSON_NAME", "float sinks = 8;", 'float sinks = 8 [json_name = "s"];'),
    ("FIELD_SAME_TYPE", "float sinks = 8;", "double sinks = 8;"),
    ("FIELD_SAME_CARDINALITY", "repeated float sinks", "float sinks"),
    ("FIELD_SAME_CARDINALITY", "optional float scale", "float scale"),
    ("FIELD_SAME_ONEOF", "RegionSlice slice = 4;", "} oneof other { RegionSlice slice = 4;"),
    ("ENUM_NO_DELETE", "PageOwner", "Owner"),
    ("ENUM_VALUE_NO_DELETE", "PRECISION_INT8 = 2;", "PRECISION_INT8 = 200;"),
    ("ENUM_VALUE_SAME_NAME", "PRECISION_INT8 = 2;", "PRECISION_I8 = 2;"),
]


def objections(folder: Path, cache: Path) -> list[dict[str, str]]:
    command = [str(Path(sys.executable).with_name("buf")), "breaking", "--error-format=json"]
    done = subprocess.run(
        [*command, folder, "--against", PROTO / "released.binpb"],
        env=os.environ | {"BUF_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
        check=False,
    )
    found = [json.loads(line) for line in done.stdout.splitlines()]
    assert done.returncode == (100 if found else 0), done.stderr
    return found


def rules_against(folder: Path, *edits: tuple[str, str]) -> set[str]:
    file = shutil.copytree(PROTO, folder / "proto") / "attnd/v1/attnd.proto"
    text = file.read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    file.write_text(text)
    return {objection["type"] for objection in objections(folder / "proto", folder / "cache")}


def test_released_clients_keep_working(tmp_path: Path) -> None:
    assert [objection["message"] for objection in objections(PROTO, tmp_path)] == []


@pytest.mark.parametrize(("rule", "old", "new"), BREAKS, ids=[rule for rule, *_ in BREAKS])
def test_a_break_is_caught(tmp_path: Path, rule: str, old: str, new: str) -> None:
    assert rule in rules_against(tmp_path, (old, new))


def test_additions_pass(tmp_path: Path) -> None:
    assert not rules_against(
        tmp_path,
        (TUNE, TUNE + TUNE.replace("rpc Tune", "rpc Retune")),
        ("float sinks = 8;", "float sinks = 8; bool novel = 800;"),
        ("PRECISION_INT8 = 2;", "PRECISION_INT8 = 2; PRECISION_NOVEL = 200;"),
    )
