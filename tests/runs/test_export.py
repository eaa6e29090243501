"""`diffusion-rl export`: which weights it writes, where, and to the hub."""

import base64
import json
import os
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from diffusion_rl.cli import main
from tests.support.helpers import (
    ROOT,
    assert_same,
    assert_same_image,
    distance,
    load_export,
    open_model,
    our_image,
    serve,
    stock_image,
    stock_pipeline,
    train,
)

LORA = "pytorch_lora_weights.safetensors"
UNET = "unet/diffusion_pytorch_model.safetensors"
RELEASED = ROOT / "tests/fixtures/format-1/run"


def export(run, output, *arguments):
    assert main(["export", str(run), "--output", output, "--set", "sample.previews=0", *map(str, arguments)]) == 0
    return Path(output)


def refusal(capsys, *arguments):
    assert main(["export", *map(str, arguments)]) == 2
    return capsys.readouterr().err


def checkpoint(run, step, kind="weights"):
    return load_file(run / f"checkpoints/step-{step:08}/{kind}.safetensors")


def between(first, second, scale):
    assert distance(first, second) > 1e-3
    return {name: (1 - scale) * first[name] + scale * second[name] for name in first}


def test_the_default_is_the_runs_own_export_and_any_kept_step_can_be_chosen(three_stages):
    default = export(three_stages, "default")
    for name in (LORA, "learned_embeds.safetensors", "kohya/lora.safetensors"):
        assert_same(load_file(default / name), load_file(three_stages / "export" / name))
    assert_same(load_file(export(three_stages, "one", "--step", 1) / LORA), checkpoint(three_stages / "c", 1))


def test_a_scaled_new_lora_is_the_stock_pipelines_at_that_strength(three_stages, built):
    Path("base").symlink_to(built("sd"))  # an export records no path outside the working and the home folder
    scaled = export(three_stages / "a", "scaled", "--scale", 0.25, "--set", "model.pretrained=base")
    model, settings = open_model(scaled)
    stock = load_export(built("sd"), three_stages / "a/export")
    assert (stock_image(stock, steps=2) - our_image(model, settings)).abs().max() > 0.01
    stock.set_adapters(stock.get_active_adapters(), [0.25])
    assert_same_image(our_image(model, settings), stock_image(stock, steps=2))
    raw = checkpoint(three_stages / "a", 2)
    assert_same(load_file(scaled / "raw" / LORA), {k: x / 4 if "lora_B" in k else x for k, x in raw.items()})


def test_a_lora_that_started_from_another_is_blended_by_its_products(three_stages, built):
    def fused(folder, name=LORA):
        pipeline = stock_pipeline(built("sd"))
        pipeline.load_lora_weights(folder, weight_name=name)
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
        return pipeline.unet.state_dict()

    expected = between(fused(three_stages / "b/export"), fused(three_stages / "c/export"), 0.25)
    scaled = export(three_stages, "scaled", "--scale", 0.25)
    assert_same(fused(scaled), expected, 1e-6)
    assert_same(fused(scaled / "kohya", "lora.safetensors"), expected, 1e-6)
    assert json.loads((scaled / "diffusion_rl.json").read_text())["config"]["unet"]["lora"]["rank"] == 4
    assert_same(
        load_file(export(three_stages, "none", "--scale", 0) / LORA), load_file(three_stages / "b/export" / LORA)
    )


def test_tokens_are_blended_from_their_initialiser_and_an_earlier_lora_stays(three_stages):
    scaled = export(three_stages / "b", "scaled", "--scale", 0.25)
    start = {"<x>": load_file(three_stages / "b/checkpoints/start.safetensors")["tokens.text_encoder.<x>"]}
    expected = between(start, load_file(three_stages / "b/export/learned_embeds.safetensors"), 0.25)
    assert_same(load_file(scaled / "learned_embeds.safetensors"), expected, 1e-7)
    assert_same(load_file(scaled / LORA), load_file(three_stages / "a/export" / LORA))


def test_whole_weights_are_blended_with_the_base_models(make, built):
    run = train(make("sft", "pixel", unet={"lora": None}, train={"max_steps": 1}))
    expected = between(load_file(Path(built("pixel"), UNET)), load_file(run / "export" / UNET), 0.25)
    assert_same(stock_pipeline(export(run, "scaled", "--scale", 0.25)).unet.state_dict(), expected, 1e-6)


def test_a_released_run_is_exported_and_left_as_it_was():
    before = sorted(RELEASED.rglob("*"))
    written = {f"unet.{k}": x for k, x in load_file(export(RELEASED, "out", "--scale", 0.5) / UNET).items()}
    start = load_file(RELEASED / "checkpoints/start.safetensors")
    assert_same(written, between(start, checkpoint(RELEASED, 3, "average"), 0.5), 1e-6)
    assert sorted(RELEASED.rglob("*")) == before


def test_the_kohya_file_says_what_it_is(three_stages):
    with safe_open(three_stages / "a/export/kohya/lora.safetensors", "pt") as file:
        metadata = file.metadata()
    expected = {
        "ss_network_module": "networks.lora",
        "ss_network_dim": "2",
        "ss_network_alpha": "6.0",
        "ss_base_model_version": "sd_v1",
        "ss_v2": "False",
        "modelspec.architecture": "stable-diffusion-v1/lora",
        "modelspec.resolution": "16x16",
        "modelspec.trigger_phrase": "a sks",
    }
    assert metadata.items() >= expected.items()
    assert str(three_stages.parent) not in str(metadata)


def test_a_base_model_that_moved_is_taken_and_one_that_changed_is_not(three_stages, editable, capsys):
    moved = editable("sd")
    export(three_stages, "same", "--set", f"model.pretrained={moved}")
    (moved / UNET).write_bytes((moved / UNET).read_bytes()[:-4] + bytes(4))
    assert "unet changed" in refusal(capsys, three_stages, "--output", "other", "--set", f"model.pretrained={moved}")


def test_bad_requests_write_nothing(three_stages, capsys):
    for arguments, message in [
        ([three_stages, "--step", 7], "holds these steps: 1, 2"),
        ([RELEASED, "--step", "best"], "did not rank its checkpoints"),
        ([RELEASED / "checkpoints/step-00000003", "--step", 3], "is one checkpoint"),
        ([three_stages / "export"], "is an export already"),
        (["nowhere"], "is not a run"),
        ([RELEASED, "--push", "a/b/c"], "expected OWNER/NAME"),
        ([RELEASED, "--set", "train.lr=1"], "only model.pretrained"),
        ([RELEASED, "--set", "unet.lora.kohya_export=true"], "has no unet.lora"),
    ]:
        assert message in refusal(capsys, *arguments, "--output", "out")
    for flag, value in [("--scale", "-50"), ("--scale", "nan"), ("--scale", "50"), ("--step", "last")]:
        with pytest.raises(SystemExit, match="2"):
            main(["export", str(RELEASED), "--output", "out", flag, value])
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "name", ["README.md", "readme.md", "sample-1.png", LORA, "learned_embeds-x.safetensors", "unet"]
)
def test_no_file_of_an_exports_names_is_replaced_or_mixed_in(name, capsys):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert f"it holds {name}" in refusal(capsys, RELEASED, "--output", "out")
    assert os.listdir("out") == [name]
    assert Path("out", name).read_text() == "mine"


def test_the_output_is_neither_a_file_nor_a_runs_own_folder(capsys):
    shutil.copytree(RELEASED, "run")
    assert "the run writes its own files there" in refusal(capsys, "run", "--output", "run/export")
    assert "a file is in its way" in refusal(capsys, "run", "--output", "run/config.json/x")


class Hub:
    """Answers as the hub does to a client that creates a repository and commits small files."""

    def __init__(self):
        self.files, self.created, self.is_private = {}, [], True

    def __call__(self, request, body):
        address = f"http://{request.headers['Host']}/me/model"
        if request.headers["Authorization"] != "Bearer hf_may_write":
            return 401, b'{"error": "bad token %s"}' % request.headers["Authorization"].encode()
        reply = {}
        if request.path == "/api/repos/create":
            self.created.append(json.loads(body))
            reply = {"url": address}
        elif request.path == "/api/models/me/model":
            reply = {"id": "me/model", "private": self.is_private}
        elif request.path.startswith("/api/models/me/model/preupload/main"):
            files = json.loads(body)["files"]
            reply = {"files": [{"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in files]}
        elif request.path.startswith("/api/models/me/model/commit/main"):
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            reply = {"commitUrl": f"{address}/commit/{'0' * 40}", "commitOid": "0" * 40}
        elif request.path != "/api/validate-yaml":
            return 404, b"{}"
        return 200, json.dumps(reply).encode()


@pytest.fixture
def hub(monkeypatch):
    with serve(stand_in := Hub()) as address:
        # The client reads HF_ENDPOINT and its other variables into these as it is imported.
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield stand_in


def test_a_push_uploads_the_export_and_none_of_the_users_files(hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_may_write")
    Path("out").mkdir()
    Path("out/diary.txt").write_text("mine")
    out = export(RELEASED, "out", "--push", "me/model")
    on_disk = {x.relative_to(out).as_posix(): x.read_bytes() for x in out.rglob("*") if x.is_file()}
    assert on_disk.pop("diary.txt") == b"mine"
    assert hub.files == on_disk
    assert {"README.md", UNET} <= hub.files.keys()
    assert hub.created == [{"name": "model", "organization": "me", "visibility": "private"}]
    assert capsys.readouterr().out.strip().endswith("/me/model")
    assert len({path.stat().st_mode for path in out.rglob("*.*")}) == 1


def test_a_refused_push_keeps_the_export_and_hides_the_token(hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_may_only_read")
    message = refusal(capsys, RELEASED, "--output", "out", "--push", "me/model")
    assert "hf auth login" in message
    assert "hf_may_only_read" not in message
    assert Path("out/diffusion_rl.json").exists()
    assert not hub.files


def test_a_push_to_a_public_repository_must_be_meant(hub, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_may_write")
    hub.is_private = False
    assert "--public" in refusal(capsys, RELEASED, "--output", "out", "--push", "me/model")
    assert not hub.files
    export(RELEASED, "again", "--push", "me/model", "--public")
    assert UNET in hub.files
