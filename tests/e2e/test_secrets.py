"""A secret in any place that can hold one reaches no file and no message."""

import sys
from pathlib import Path

import pytest
import wandb

from diffusion_rl import redaction
from diffusion_rl.cli import main
from diffusion_rl.config.stage import merge
from diffusion_rl.io import http
from tests.support.helpers import (
    assert_same_image,
    column,
    open_model,
    our_image,
    serve,
    train,
    write_config,
    write_shards,
)

pytestmark = pytest.mark.long

SECRET = "s3cr3t-v4lue-0123"


@pytest.fixture(autouse=True)
def _nothing_is_known_beforehand(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())
    monkeypatch.setattr(http, "FIRST_PAUSE", 0)


@pytest.fixture
def run_and_search(capfd, caplog, monkeypatch):
    """Run a command, and look for the secret in all that it printed, logged and wrote."""

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["diffusion-rl", *arguments])
        assert main(arguments) == code
        wandb.teardown()
        printed = "".join(capfd.readouterr())
        assert SECRET not in printed + caplog.text
        files = [path for folder in ("run", "cache") for path in Path(folder).rglob("*") if path.is_file()]
        assert not [path for path in files if SECRET.encode() in path.read_bytes()]
        return printed

    return run


@pytest.mark.parametrize(
    "pattern",
    [
        "http://me:{secret}@{host}/{shards}",
        "http://{host}/{shards}?X-Amz-Signature={secret}&a=b",
        "pipe:K={secret} cat {shards}",
    ],
    ids=["user part", "query", "pipe"],
)
def test_a_shards_address(make, built, run_and_search, pattern):
    shards = write_shards([3] * 11)["urls"]
    Path("shards/00001.tar").write_bytes(Path("shards/00001.tar").read_bytes()[:600])

    def answer(request, _):
        return 200, Path(request.path[1:].partition("?")[0]).read_bytes()

    with serve(answer) as url:

        def urls(secret):
            return "--set=data.urls=" + pattern.format(secret=secret, host=url.removeprefix("http://"), shards=shards)

        raw = make("sft", data={"type": "webdataset", "urls": "replaced", "shuffle": False})
        training = ["train", "--config", write_config(raw), "--allow-pipe"]
        run_and_search(*training, urls(SECRET))
        run_and_search(*training, urls(f"new-{SECRET}"), "--resume", "--set=train.max_steps=4")
        assert len(column("run", "loss")) == 4

        scoring = ["evaluate", "--run", "run", "--allow-pipe", "--samples", "2", "--features", built("classifier")]
        assert "--set data.urls=" in run_and_search(*scoring, code=2)
        assert "--set data.urls=" in run_and_search("train", "--config", "run/config.json", "--resume", code=2)
        run_and_search(*scoring, urls(SECRET))
    run_and_search(
        *training, urls(SECRET).replace("shards/", "gone/"), "--overwrite", code=2 if "pipe" in pattern else 1
    )


def test_a_rewards_options_the_environment_and_the_tracker(make, run_and_search, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", f"{SECRET}-of-the-environment")
    options = {
        "api_key": SECRET,
        "url": f"https://host/?key={SECRET}",
        "headers": {"Authorization": f"Bearer {SECRET}"},
    }
    tracker = {"type": "wandb", "upload_checkpoints": True, "extra": {"data": f"s3://me:{SECRET}@bucket/x"}}
    raw = make("ddpo", "pixel", trainer={"rewards": [{"type": "tests.plugins:talkative", "options": options}]})
    training = ["train", "--config", write_config(raw | {"tracker": tracker}), "--resume"]
    run_and_search(*training, f"--set=tracker.extra.password={SECRET}")
    assert list(Path("run/wandb").glob("offline-*/*.wandb"))
    monkeypatch.setenv("TALK", "1")
    assert "refused" in run_and_search(*training, code=1)


def test_a_captioners_key_that_its_server_echoes(make, built, run_and_search, monkeypatch):
    monkeypatch.setenv("JUDGE", SECRET)
    with serve(lambda *_: (401, b'{"error": "bad key %s"}' % SECRET.encode())) as url:
        captioner = {"type": "openai", "url": url, "model": "m", "api_key_env": "JUDGE"}
        reward = {"type": "caption_bertscore", "captioner": captioner, "scorer": built("bert"), "scorer_layer": 1}
        raw = make("ddpo", trainer={"rewards": [reward]})
        assert "bad key" in run_and_search("train", "--config", write_config(raw), code=1)


@pytest.mark.parametrize(
    "assignment",
    [
        f"data.url=https://host/0.tar?token={SECRET}",
        f"data.paht=pipe:curl -H 'Key: {SECRET}' x.tar",
        f"model.token={SECRET}",
        f"https://me:{SECRET}@host",
        f'trainer={{"type": "ddpo", "rewards": [{{"type": "caption_bertscore", "captioner": '
        f'{{"type": "llava_server", "url": "http://me:{SECRET}@127.0.0.1"}}}}]}}',
    ],
    ids=range(5),
)
def test_a_value_that_an_error_quotes(make, run_and_search, assignment):
    run_and_search("train", "--config", write_config(make("sft")), "--set", assignment, code=2)


def test_an_embeddings_folder(make, run_and_search):
    data = write_shards([2]) | {"embeddings": {"path": f"memory://me:{SECRET}@bucket/vectors"}}
    run_and_search("train", "--config", write_config(make("sft", "cascade", data=data)), code=2)


def test_text_and_keys_that_only_look_secret_are_kept():
    kept = {"prompts": ["pipe: a drawing", "who? me"], "max_tokens": "many", "api_key_env": "NAME", "urls": "s3://a/b"}
    kept |= {"trigger_token": "sks", "placeholder_token": "<my-long-cat>", "path": "abfs://container@account/x"}
    kept |= {"shards": ["https://host/0.tar?download=true", "http://host:80/a@b?file=s-{0..9}.tar"]}
    assert redaction.redact_config(kept) == kept


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"x-api-key": SECRET}},
        {"accessToken": SECRET},
        {"openai_key": SECRET},
        {"auth": ["me", SECRET]},
        {"secret": {"value": SECRET}},
        {"prompt_server": f"http://me:{SECRET}@host"},
        {"bucket": f"s3://ID:ab/{SECRET}@bucket/x"},
        {"url": f"https://host/x?t={SECRET}"},
    ],
    ids=range(8),
)
def test_the_usual_spellings_of_a_secret(options):
    once = redaction.redact_config(options)
    assert SECRET not in str(once)
    assert redaction.redact_config(once) == once


def test_an_export_finds_its_prompts_and_keeps_them_whole(make, tmp_path_factory):
    (prompts := tmp_path_factory.mktemp("elsewhere") / "prompts.txt").write_text("a cat")
    held_out = {"samples": 2, "metrics": [], "prompts": ["/imagine a cat, f/2 lens"]}
    run = train(make("ddpo", data={"prompts": None, "source": str(prompts)}, evaluate=held_out, train={"max_steps": 1}))
    assert main(["sample", "run/export", "--count", "1"]) == 0
    assert held_out["prompts"][0] in (run / "export/diffusion_rl.json").read_text()


@pytest.mark.parametrize(
    ("family", "lora"), [("sd", {}), ("sd", None), ("cascade", None)], ids=["lora", "whole", "cascade"]
)
def test_an_export_names_no_local_folder_and_still_samples(make, pictures, tmp_path, family, lora):
    raw = merge(make("sft", family, train={"max_steps": 1}), {"unet": {"lora": lora}})
    run = train(raw, output_dir=str(tmp_path / "run"))
    for path in (run / "export").rglob("*"):
        assert not path.is_file() or str(tmp_path.parent).encode() not in path.read_bytes(), path
    given = ["--image", f"{pictures}/000.png"] if family == "cascade" else ["--prompt", "a cat"]
    assert main(["sample", "run/export", "--count", "1", *given]) == 0


def test_an_export_that_was_moved_says_how_to_find_its_base_model(make, built, capsys, monkeypatch):
    monkeypatch.setenv("HOME", "/nowhere")
    (train(make("sft")) / "export").rename("moved")
    command = ["sample", "moved", "--prompt", "a cat", "--count", "1"]
    assert main(command) == 2
    assert "--set model.pretrained=PATH" in capsys.readouterr().err
    assert main([*command, "--set", f"model.pretrained={built('sd')}"]) == 0

    monkeypatch.setenv("HOME", str(Path(built("sd")).parent))
    (train(make("sft"), overwrite=True) / "export").rename("at-home")
    assert_same_image(our_image(*open_model("at-home")), our_image(*open_model("run")))
