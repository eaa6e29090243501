"""JSON files of prompts, and how their fields reach users' rewards and servers."""

import base64
import io
import json
import threading
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from diffusion_rl import InputError, reward
from diffusion_rl.errors import RewardError
from diffusion_rl.redaction import redact
from tests.support.datasets import prompts_from, read
from tests.support.helpers import ROOT, column, serve, train
from tests.support.manual import blocks
from tests.support.scoring import IMAGES, PICTURES, PROMPTS, load, score

ROWS = [{"prompt": "a cat", "channel": 0}, {"prompt": "a cat", "channel": 2}]


@pytest.mark.parametrize("key", ["prompt", "text", "caption", "Prompt"])
def test_rows_with_the_same_text_keep_their_own_fields(key):
    rows = [{key: " a  cat", "count": 1}, {key: "a cat", "tags": ["red"]}]
    for prompts in (prompts_from(rows), read("prompts.JSON", json.dumps(rows, indent=2))):
        assert prompts == ["a cat", "a cat"]
        assert [prompt.fields for prompt in prompts] == [{"count": 1}, {"tags": ["red"]}]


def test_what_is_the_prompt():
    assert read("prompts.json", '["a cat", "a dog"]') == ["a cat", "a dog"]
    assert read("prompts.txt", '{"prompt": "a cat"}') == ['{"prompt": "a cat"}']
    (prompt,) = prompts_from([{"text": "open", "prompt": "a sign"}])
    assert (prompt, prompt.fields) == ("a sign", {"text": "open"})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.jsonl", '{"prompt": "a"}\n\n{"text": "b"}', 'p.jsonl, line 3: needs the key "prompt", but has text'),
        ("p.jsonl", '{"prompt": "a"}\na dog', "p.jsonl, line 2: expected one JSON object"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "p.jsonl, line 1: .*appears twice"),
        ("p.jsonl", '{"prompt": null}', "p.jsonl, line 1: the prompt null is not text"),
        ("p.json", '["a", " "]', "p.json, entry 2: the prompt is empty"),
        ("p.json", '{"prompt": "a"}', "p.json is not a list"),
        ("p.json", '{"prompt": "a"}\n{"prompt": "b"}', "p.json: line 2.*jsonl"),
        ("p.csv", "prompt,count\na cat,2\nTotal,2", "p.csv, line 3: .*row of totals"),
        ("p.json", "[]", "p.json holds no prompts"),
    ],
)
def test_bad_files_are_refused_by_place(name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


@pytest.mark.parametrize("line", ["```", "prompt,count"])
def test_a_markdown_fence_or_a_second_header_is_no_prompt(line):
    with pytest.raises(InputError, match=r"line 3: .* no row"):
        read("p.csv", f"prompt,count\na cat,2\n{line}\n")


@reward(differentiable=True)
def channel(images, prompts, fields):
    """The value of the field, on the images' graph. It also empties the dicts that it gets."""
    return images.mean((1, 2, 3)) * 1e-3 + torch.tensor([row.pop("channel") for row in fields])


@reward
class Channel:
    def __call__(self, images, prompts, fields):
        return [row["channel"] for row in fields]


@reward
class ChannelModule(torch.nn.Module):
    def forward(self, images, prompts, fields):
        return [row["channel"] for row in fields]


@pytest.mark.parametrize("name", ["channel", "Channel", "ChannelModule"])
def test_a_reward_that_asks_for_fields_gets_its_own_copies(name):
    prompts = prompts_from(ROWS)
    scores = load(f"{__name__}:{name}").score(IMAGES, prompts)
    assert scores[:, 0].tolist() == pytest.approx([0, 2], abs=1e-3)
    assert prompts[1].fields == {"channel": 2}


def test_an_option_named_fields_stays_an_option():
    scores = score(f"{__name__}:channel", options={"fields": [{"channel": 5}, {"channel": 7}]})
    assert scores.tolist() == pytest.approx([5, 7], abs=1e-3)


@pytest.mark.parametrize("kind", ["ddpo", "reward_backprop"])
def test_fields_reach_the_reward_in_training_and_evaluation(make, kind):
    prompts_from(ROWS)
    config = make(kind, trainer={"rewards": [{"type": f"{__name__}:channel"}]}, train={"max_steps": 1, "batch_size": 8})
    config["data"] = {"type": "prompts", "source": "prompts.jsonl"}
    run = train(config, evaluate={"samples": 2, "metrics": []})
    assert 0.1 < column(run, "reward/channel")[0] < 1.9
    assert column(run, "eval/reward")[0] == pytest.approx(1, abs=1e-3)


def test_the_http_reward_sends_images_prompts_fields_and_its_key(monkeypatch):
    monkeypatch.setenv("SCORER", "a-long-pass-phrase")
    requests = []

    def answer(request, body):
        requests.append((request.path, request.headers["Authorization"], json.loads(body)))
        return (503, b"") if len(requests) == 1 else (200, b'{"scores": [1, -0.5]}')

    with serve(answer) as url:
        scores = load("http", url=f"{url}/score", api_key_env="SCORER").score(IMAGES, prompts_from(ROWS))
    assert scores[:, 0].tolist() == [1, -0.5]
    path, authorization, batch = requests[1]
    assert (path, authorization) == ("/score", "Bearer a-long-pass-phrase")
    assert (batch["prompts"], batch["fields"]) == (["a cat", "a cat"], [{"channel": 0}, {"channel": 2}])
    sent = Image.open(io.BytesIO(base64.b64decode(batch["images"][1])))
    assert (sent.format, sent.tobytes()) == ("PNG", PICTURES[1].tobytes())
    assert redact("a-long-pass-phrase") == "<redacted>"


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"<html>", "after 1 tries: a reply that is not in the expected form"),
        (b'{"rewards": [1, 2]}', 'must answer {"scores"'),
        (b'{"scores": [1, null]}', 'None for the prompt "a dog"'),
        (b'{"scores": [1]}', "for 2 images"),
        (b'{"scores": [1, NaN]}', "NaN"),
    ],
)
def test_bad_replies_to_the_http_reward(reply, message):
    with serve(lambda *_: (200, reply)) as url, pytest.raises(RewardError, match=f"reward http .*{message}"):
        score("http", url=url, retries=0)


def test_the_http_reward_gives_up_at_its_timeout():
    with serve(lambda *_: time.sleep(1) or (200, b"")) as url, pytest.raises(RewardError, match="timed out"):
        score("http", url=url, retries=0, timeout=0.05)


def test_the_manuals_examples_run(monkeypatch):
    (server_code,) = blocks(ROOT / "docs/rewards.md", "python")
    _, reward_code, _ = blocks(ROOT / "docs/python.md", "python")
    names = {}
    thread = threading.Thread(target=exec, args=(server_code.replace("8000", "0"), names), daemon=True)
    thread.start()
    while thread.is_alive() and "server" not in names:
        time.sleep(0.01)
    greys = torch.tensor([0.2, 0.8]).view(2, 1, 1, 1).expand(2, 3, 8, 8)
    with names["server"] as server:
        scores = load("http", url=f"http://127.0.0.1:{server.server_port}").score(greys, PROMPTS)
        server.shutdown()
    assert scores[:, 0].tolist() == pytest.approx([0.2, 0.8])

    Path("manual_rewards.py").write_text(reward_code)
    monkeypatch.syspath_prepend(Path.cwd())
    scores = load("manual_rewards:chosen_colour").score(IMAGES, prompts_from(ROWS))
    assert scores[:, 0].tolist() == pytest.approx([IMAGES[0, 0].mean().item(), IMAGES[1, 2].mean().item()])
