"""The real client, offline: its log is read back."""

import json
import struct
from pathlib import Path
from types import SimpleNamespace

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.helpers import column, train

KEY = "0123456789abcdef" * 2 + "01234567"


def records(path):
    """After a 7-byte header, protobufs in LevelDB's log framing."""
    data, at, pending = path.read_bytes(), 7, b""
    while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_run_keeps_its_history_and_leaks_no_key(make, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    tracker = {"type": "wandb", "offline": True, "project": "p", "extra": {"note": "mine"}, "upload_checkpoints": True}
    raw = make("ddpo", tracker=tracker, sample={"previews": 2})
    train(raw, train={"max_steps": 2})
    train(raw, resume=True)
    wandb.teardown()
    logged = [record for path in sorted(Path("run/wandb").glob("offline-*/*.wandb")) for record in records(path)]
    assert len({x.run.run_id for x in logged if x.HasField("run")}) == 1
    assert "could not" not in caplog.text
    history = [values(x.history.item) for x in logged if x.HasField("history")]
    assert [(row["step"], row["loss"]) for row in history if "loss" in row] == list(enumerate(column("run", "loss"), 1))
    assert any(row.get("rewards/brightness/_type") == "histogram" for row in history)
    assert any(sorted(row.get("samples/captions", [])) == ["a cat", "a dog"] for row in history)
    config = {k: v for x in logged for k, v in values(x.config.update).items()}
    assert config["note"] == "mine"
    assert config["train"]["lr"] == 0.01
    uploads = [{file.path for file in x.artifact.manifest.contents} for x in logged if x.HasField("artifact")]
    assert any({"checkpoints/start.safetensors", "checkpoints/step-00000003/checkpoint.json"} <= x for x in uploads)
    assert not any(KEY.encode() in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_a_failing_tracker_does_not_end_training(make, monkeypatch, caplog):
    def refuse(**_):
        raise wandb.Error(f"bad key {KEY}")

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(wandb, "init", refuse)
    assert len(column(train(make("sft", "new", tracker={"type": "wandb"})), "loss")) == 3
    assert "wandb could not start" in caplog.text
    assert KEY not in caplog.text


def test_a_checkpoint_is_fetched_from_a_run(make, monkeypatch):
    raw = make("sft", "new")
    train(raw, output_dir="remote", train={"max_steps": 2})
    artifacts = {"me/p/checkpoint-abc:latest": SimpleNamespace(digest="d", download=lambda _: "remote")}
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(artifact=artifacts.__getitem__))
    fetched = train(raw, load={"source": "wandb", "path": "me/p/abc", "resume": True})
    assert column(fetched, "loss") == column(train(raw, output_dir="unbroken"), "loss")
