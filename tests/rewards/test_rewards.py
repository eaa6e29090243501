import hashlib
import io
import json
import pickle
import threading
import time
from pathlib import Path

import open_clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch.testing import assert_close

from diffusion_rl import InputError, limits
from diffusion_rl.errors import RewardError
from diffusion_rl.io import http
from diffusion_rl.rewards import clip
from tests.support import tiny
from tests.support.helpers import build, saved, serve, train
from tests.support.scoring import IMAGES, PICTURES, PROMPTS, Trap, score


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(http, "FIRST_PAUSE", 0)


def test_jpeg_rewards_are_the_size_in_kilobytes():
    sizes = torch.tensor([len(saved(image, "JPEG", quality=95)) / 1000 for image in PICTURES])
    assert_close((score("jpeg_incompressibility"), score("jpeg_compressibility")), (sizes, -sizes))


@torch.no_grad()
def test_clip_rewards_match_open_clips_own_preprocessing(built):
    name, head = f"local-dir:{built('open_clip')}", tiny.aesthetic_head()
    torch.save(head.state_dict(), "head.pth")
    network, _, preprocess = open_clip.create_model_and_transforms(name)
    embeddings = network.eval().encode_image(torch.stack([preprocess(image) for image in PICTURES]), normalize=True)
    assert_close(score("aesthetic", model=name, head="head.pth"), head.layers(embeddings)[:, 0], atol=1e-5, rtol=0)
    expected = F.cosine_similarity(embeddings, network.encode_text(open_clip.tokenize(PROMPTS)))
    assert_close(score("clip_score", model=name), expected, atol=2e-4, rtol=0)


def test_clip_is_never_random_or_the_wrong_variant(editable):
    (folder := editable("open_clip")).joinpath("open_clip_model.safetensors").unlink()
    with pytest.raises(InputError, match="cannot load the open_clip model"):
        score("clip_score", model=f"local-dir:{folder}")
    with pytest.raises(InputError, match="ViT-L-14-quickgelu"):
        score("clip_score", model="ViT-L-14")


def test_the_head_is_checked_and_downloaded_once(monkeypatch):
    calls = []
    with serve(lambda *_: calls.append(1) or (200, b"head")) as url:
        monkeypatch.setattr(clip, "HEAD_URL", url)
        with pytest.raises(InputError, match="SHA-256"):
            clip.cached_head()
        monkeypatch.setattr(clip, "HEAD_SHA256", hashlib.sha256(b"head").hexdigest())
        assert clip.cached_head().read_bytes() == clip.cached_head().read_bytes() == b"head"
    assert len(calls) == 2


def test_classifier_matches_the_transformers_pipeline(built):
    results = transformers.pipeline("image-classification", built("classifier"), device="cpu")(PICTURES)
    expected = [sum(x["score"] for x in result if x["label"] in ("tabby, cat", "dog")) for result in results]
    assert score("classifier", model=built("classifier"), labels=["Cat", 1]).tolist() == pytest.approx(
        expected, abs=1e-3
    )
    for label, message in {"crane": "fits several", "dogg": 'did you mean "dog"', 7: "only 4 classes"}.items():
        with pytest.raises(InputError, match=message):
            score("classifier", model=built("classifier"), labels=[label])


@pytest.mark.parametrize("name", ["tests.plugins:unmarked", "os:abort"])
def test_what_is_not_a_reward_is_refused_uncalled(name):
    with pytest.raises(InputError, match="is not a reward"):
        score(name)


def test_rewards_are_tried_before_anything_is_written(make, monkeypatch):
    monkeypatch.setenv("FAIL_AT", "1")
    with pytest.raises(RewardError, match="reward Flaky failed"):
        train(make("ddpo", "pixel", trainer={"rewards": [{"type": "tests.plugins:Flaky"}]}))
    assert not Path("run/config.json").exists()


def test_rewards_overlap_with_sampling(make):
    trainer = build(make("ddpo", "pixel", sample={"batch_size": 4})).trainer
    scoring, drawing = threading.Event(), threading.Event()

    def slow_reward(images, prompts):
        scoring.set()
        assert drawing.wait(30)
        return images.mean((1, 2, 3))

    def on_forward(*_):
        calls.append(1)
        if len(calls) == 4:  # the second batch's first step
            assert scoring.wait(30)
            drawing.set()

    calls, trainer.rewards.rewards = [], [slow_reward]
    trainer.model.denoiser.network.register_forward_hook(on_forward)
    assert "reward/mean" in next(trainer.updates(0)).metrics


def chat_reply(text):
    return 200, json.dumps({"choices": [{"message": {"content": text}}]}).encode()


@pytest.fixture
def ask(built):
    def scores(protocol, url, images=IMAGES, **options):
        if protocol == "llava_server":
            return score("caption_bertscore", images, captioner={"type": protocol, "url": url, **options})
        captioner = {"type": protocol, "url": f"{url}/v1", "model": "m", **options}
        return score("caption_bertscore", images, captioner=captioner, scorer=built("bert"), scorer_layer=1)

    return scores


def test_an_openai_endpoint_is_retried_and_its_captions_scored(ask, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    requests = []

    def answer(request, body):
        requests.append((request.path, request.headers["Authorization"], json.loads(body)))
        return (503, b"") if len(requests) == 1 else chat_reply("The image contains a cat")

    with serve(answer) as url:
        matching, other = ask("openai", url, api_key_env="MY_KEY")
    assert matching == pytest.approx(1)
    assert other < 0.99
    assert len(requests) == 3
    path, key, body = requests[-1]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer secret", "m")
    assert body["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/jpeg;base64,/9j/")


def test_a_reply_with_no_content_is_an_empty_caption(ask):
    with serve(lambda *_: chat_reply(None)) as url:
        assert ask("openai", url).tolist() == [0, 0]


def refusal(status, reason):
    return status, json.dumps({"error": {"message": reason}}).encode()


def test_options_that_newer_openai_models_refuse_are_changed(ask):
    accepted = []

    def answer(_, body):
        options = json.loads(body)
        if "max_tokens" in options:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "temperature" in options:
            return refusal(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        accepted.append(options["max_completion_tokens"])
        return chat_reply("The image contains a cat")

    with serve(answer) as url:
        assert ask("openai", url, max_tokens=7, retries=0)[0] == pytest.approx(1)
    assert accepted == [7, 7]


def test_a_refusal_gives_its_reason_without_the_key(ask, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    server = serve(lambda *_: refusal(401, "Incorrect API key provided: secret."))
    with server as url, pytest.raises(RewardError, match=r"HTTP 401: Incorrect API key provided: \*\*\*\.$"):
        ask("openai", url, api_key_env="MY_KEY")


def test_the_llava_server_protocol(ask):
    requests = []

    def answer(_, body):
        requests.append(request := pickle.loads(body))
        return 200, pickle.dumps({"recall": [[float("cat" in text)] for (text,) in request["answers"]]})

    with serve(answer) as url:
        assert ask("llava_server", url, IMAGES.repeat(9, 1, 1, 1)).tolist() == [1, 0] * 9
    assert [len(request["images"]) for request in requests] == [16, 2]
    assert requests[1]["answers"] == [["The image contains a cat"], ["The image contains a dog"]]
    assert requests[1]["queries"] == [["Answer concisely: what is going on in this image?"]] * 2
    assert Image.open(io.BytesIO(requests[1]["images"][0])).format == "JPEG"


@pytest.mark.parametrize("protocol", ["openai", "llava_server"])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda: (500, b"secret"), "after 2 tries: HTTP 500"),
        (lambda: (401, b"secret"), "after 1 tries: HTTP 401"),
        (lambda: time.sleep(1) or (200, b""), "timed out"),
        (lambda: (200, b"<html>secret"), "not in the expected form"),
        (lambda: (200, pickle.dumps({"recall": [[1.0]]})), "not in the expected form"),
        (lambda: (200, pickle.dumps(Trap())), "not in the expected form"),
        (lambda: (200, bytes(2000)), "over the limit"),
    ],
    ids=["down", "refused", "slow", "nonsense", "short", "code", "huge"],
)
def test_bad_servers(ask, monkeypatch, protocol, answer, message):
    monkeypatch.setattr(limits, "REPLY_BYTES", 1000)
    with serve(lambda *_: answer()) as url, pytest.raises(RewardError, match=f"caption_bertscore.*{message}") as error:
        ask(protocol, url, timeout=0.05 if message == "timed out" else 30, retries=1)
    assert "secret" not in str(error.value)
    assert not Path("sprung").exists()
