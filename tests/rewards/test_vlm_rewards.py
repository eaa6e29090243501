"""The rewards that ask a vision-language model: the judge and OCR."""

import json
import math
from contextlib import contextmanager

import matplotlib.cbook
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from pydantic import TypeAdapter
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl import InputError
from diffusion_rl.config.rewards import LocalCaptioner, RewardConfig
from diffusion_rl.errors import RewardError, RunError
from diffusion_rl.io.images import Size
from diffusion_rl.rewards.captioners import LocalModel
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.rewards.judge import read_mark
from tests.support.datasets import prompts_from
from tests.support.helpers import serve
from tests.support.scoring import IMAGES, PICTURES, load

SMOLVLM = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct"}
UNASKED = {"type": "openai", "url": "http://127.0.0.1/v1", "model": "m"}


@contextmanager
def endpoint(choose):
    """A `vlm` section and the requests that its server gets. `choose(question)` gives the reply's choice."""
    requests = []

    def answer(_, body):
        requests.append(chat := json.loads(body))
        return 200, json.dumps({"choices": [choose(chat["messages"][0]["content"][1]["text"])]}).encode()

    with serve(answer) as url:
        yield {"type": "openai", "url": url, "model": "m", "retries": 0}, requests


def says(text):
    return {"message": {"content": text}}


def weighs(probabilities):
    likeliest = [{"token": token, "logprob": math.log(share)} for token, share in probabilities.items()]
    return says("Yes") | {"logprobs": {"content": [likeliest[0] | {"top_logprobs": likeliest}]}}


def scores(rewards, prompts, images=IMAGES):
    return rewards.score(images[: len(prompts)], prompts)[:, 0].tolist()


@torch.no_grad()
def test_a_local_judge_matches_a_forward_pass_on_each_image_alone(built, monkeypatch):
    monkeypatch.setattr("diffusion_rl.parallel.precision.has_bf16", lambda device: False)
    processor = transformers.AutoProcessor.from_pretrained(built("vlm"))
    network = transformers.AutoModelForImageTextToText.from_pretrained(built("vlm"))
    prompts = ["cat", "a red red dog"]  # of different lengths, so that one is padded
    expected = []
    for image, prompt in zip(PICTURES, prompts, strict=True):
        logits = network(**processor(text=f"<image> not {prompt}", images=image, return_tensors="pt")).logits
        four_words = logits[0, -1, processor.tokenizer.convert_tokens_to_ids(["yes", "Yes", "no", "NO"])]
        expected.append(float(four_words.softmax(0)[:2].sum()))
    judge = load("judge", vlm={"model": built("vlm")}, question="not {prompt}", offload=True)
    assert scores(judge, prompts) == pytest.approx(expected, abs=1e-4)


def test_local_rewards_can_be_tried_out_in_half_precision(built, monkeypatch):
    monkeypatch.setattr("diffusion_rl.parallel.precision.has_bf16", lambda device: True)
    judge = load("judge", vlm={"model": built("vlm")}, offload=True)
    judge.try_out(Size(16, 24), "a cat")
    assert judge.rewards[0].vlm.network.dtype == torch.bfloat16
    load("ocr", vlm={"model": built("vlm"), "max_tokens": 2}).try_out(Size(16, 24), 'a "cat"')


def test_a_remote_judge_weighs_yes_against_no(caplog):
    replies = {
        "sure": weighs({"Yes": 0.5, " yes": 0.1, "No": 0.2, "Yesterday": 0.1, "Not": 0.1}),
        "certain": weighs({"YES": 0.9}),
        "chatty": weighs({"The": 0.9}),
        "declined": {"message": {"content": None, "refusal": "I cannot help."}, "logprobs": {"content": None}},
    }
    with endpoint(replies.get) as (vlm, requests):
        judge = load("judge", vlm=vlm, question="{prompt}")
        assert scores(judge, list(replies), IMAGES.repeat(2, 1, 1, 1)) == pytest.approx([0.75, 1, 0, 0])
    assert {"logprobs": True, "top_logprobs": 20, "max_tokens": 1}.items() <= requests[0].items()
    assert caplog.text.count("neither yes nor no") == 1


@pytest.mark.parametrize("logprobs", [None, {"content": []}, {"content": [{"token": "Yes", "top_logprobs": []}]}])
def test_a_server_with_no_logprobs_is_an_error(logprobs):
    server = endpoint(lambda _: says("Yes") | {"logprobs": logprobs})
    with server as (vlm, _), pytest.raises(RewardError, match="gave no top_logprobs"):
        load("judge", vlm=vlm).try_out(Size(16, 16), "a cat")


def test_marks_are_read_as_models_write_them():
    fours = ["4", " 4.", "4/5", "**4** out of 5", "On a scale of 1 to 5, it is a 4", "2 cats. **Final Score:** 4"]
    fours += ['{"cats": 2, "score": 4}', "Score: 1 for style.\nScore (1-5): 4"]
    assert [read_mark(answer, 5) for answer in fours] == [4] * len(fours)
    assert read_mark("3.5", 5) == 3.5
    unclear = ["", "good", "6", "-1", "Score: -1", "3 or 4", "4/10"]
    assert [read_mark(answer, 5) for answer in unclear] == [None] * len(unclear)


def test_a_rubric_gives_a_share_and_warns_once(caplog):
    with endpoint(says) as (vlm, requests):
        judge = load("judge", vlm=vlm | {"max_tokens": 99}, question="{prompt}", scale=5)
        assert scores(judge, ["Score: 4", "lovely"]) == [0.8, 0]
        assert scores(judge, ["awful", "5"]) == [0, 1]
    assert requests[0]["max_tokens"] == 99
    assert "logprobs" not in requests[0]
    assert caplog.text.count("no clear mark") == 1


def test_a_question_takes_fields_and_leaves_other_braces_alone():
    rows = [{"prompt": "a {count} \\1", "count": 3, "thing": "{prompt}"}, {"prompt": "a dog", "count": 1}]
    complete, incomplete = prompts_from(rows)
    asked = []
    with endpoint(lambda question: asked.append(question) or says("1")) as (vlm, _):
        judge = load("judge", vlm=vlm, question='{prompt}: {count} {thing}?\nSay {"score": 1}', scale=1)
        scores(judge, [complete])
    assert asked == ['a {count} \\1: 3 {prompt}?\nSay {"score": 1}']
    with pytest.raises(InputError, match=r'reward judge: .*"a dog" has no field "thing"'):
        judge.check_prompts([complete, incomplete])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("judge", {"offload": True}, "offload has no effect"),
        ("judge", {"vlm": UNASKED | {"max_tokens": 5}}, "max_tokens has no effect"),
        ("judge", {"scale": 5}, "scale needs a question"),
        ("ocr", {"question": "Does it say {prompt}?"}, "must not be told"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        load(kind, **{"vlm": UNASKED} | options)


@pytest.mark.parametrize(
    ("prompt", "read", "expected"),
    [
        ('a sign "Open Late" by a "door"', "It says OPEN\nLATE.", 1),
        ("a sign \u201cOpen Late\u201d", "opxn lake", 1 - 2 / 8),
        ('"sitting"', "kitten", 1 - 3 / 7),
        ('"open"', "a long answer with other words", 0),
        ('"open"', None, 0),
    ],
)
def test_ocr_scores_the_spelling(prompt, read, expected):
    with endpoint(lambda _: says(read)) as (vlm, requests):
        assert scores(load("ocr", vlm=vlm), [prompt]) == pytest.approx([expected])
    assert "sign" not in requests[0]["messages"][0]["content"][1]["text"]


@pytest.mark.parametrize("prompt", ["a sign", "a sign 'open'", 'a 12" sign', 'a sign " "'])
def test_ocr_refuses_a_prompt_with_no_quoted_text(prompt):
    with endpoint(says) as (vlm, _), pytest.raises(InputError, match=r"reward ocr: .*sign.* no text in double quotes"):
        load("ocr", vlm=vlm).try_out(Size(16, 16), prompt)


def as_batch(pictures):
    return torch.stack([pil_to_tensor(image.convert("RGB").resize((256, 256))) for image in pictures]) / 255


@pytest.mark.slow
def test_a_real_judge_prefers_each_pictures_own_prompt():
    files = ["grace_hopper.jpg", "Minduka_Present_Blue_Pack.png"]
    images = as_batch([Image.open(matplotlib.cbook.get_sample_data(file, asfileobj=False)) for file in files])
    prompts = ["a person in a naval uniform", "a gift box"]
    judge = load("judge", vlm=SMOLVLM)
    right = scores(judge, prompts, images)
    wrong = scores(judge, prompts[::-1], images)
    assert min(right) > 0.5 > max(wrong)


def sign(text):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).text((128, 128), text, "black", font_size=40, anchor="mm")
    return image


@pytest.mark.slow
def test_a_real_reader_ranks_spellings():
    images = as_batch([sign(text) for text in ("OPEN LATE", "OPXN LAKE", "BURRITOS", "")])
    found = scores(load("ocr", vlm=SMOLVLM | {"max_tokens": 12}), ['a sign that says "open late"'] * 4, images)
    right, misspelt, other, blank = found
    assert 1 == right > misspelt > 0.5 > max(other, blank)


def hosted(url, kind="judge", **settings):
    raw = {"type": kind, "vlm": {"type": "openai", "url": url, "model": "m"}, **settings}
    return Rewards([TypeAdapter(RewardConfig).validate_python(raw)], torch.device("cpu"))


def test_a_refused_picture_scores_0_until_most_are_refused(monkeypatch):
    replies = iter([(400, b'{"error": {"message": "rejected by our safety system"}}')] * 99)
    with serve(lambda *_: next(replies)) as url:
        judge = hosted(url)
        assert not judge.score(torch.zeros(16, 3, 8, 8), ["a cat"] * 16).any()
        with pytest.raises(RunError, match="17 of its 17 answers were unusable"):
            judge.score(torch.zeros(1, 3, 8, 8), ["a cat"])


def test_a_deployments_limits_are_followed(monkeypatch):
    pauses, asked = [], []
    monkeypatch.setattr("diffusion_rl.io.http.time.sleep", pauses.append)
    yes = {"choices": [{"logprobs": {"content": [{"top_logprobs": [{"token": "Yes", "logprob": -0.1}]}]}}]}

    def answer(_, body):
        asked.append(json.loads(body)["top_logprobs"])
        if asked[-1] > 5:
            return 422, b'{"detail": [{"loc": ["body", "top_logprobs"], "msg": "must be at most 5"}]}'
        return (429, b'[{"error": {"message": "quota"}}]') if len(asked) < 6 else (200, json.dumps(yes).encode())

    with serve(answer) as url:
        assert hosted(url).score(torch.zeros(1, 3, 8, 8), ["a cat"]).item() == 1
    assert asked == [20, 5, 5, 5, 5, 5]
    assert sum(pauses) > 60


def test_a_reader_that_runs_out_of_tokens_is_not_taken_to_have_read_nothing(caplog):
    with serve(lambda *_: (200, b'{"choices": [{"message": {"content": ""}, "finish_reason": "length"}]}')) as url:
        hosted(url, "ocr").score(torch.zeros(1, 3, 8, 8), ['a sign that says "open"'])
    assert "vlm.max_tokens ran out" in caplog.text


def test_a_local_model_keeps_its_rotary_frequencies_in_fp32(built, monkeypatch):
    monkeypatch.setattr("diffusion_rl.rewards.captioners.choose_dtype", lambda *_: torch.bfloat16)
    (model := LocalModel(LocalCaptioner(model=built("vlm")))).to(torch.device("cpu"))
    assert model.network.dtype == torch.bfloat16
    assert {x.dtype for name, x in model.network.named_buffers() if "inv_freq" in name} == {torch.float32}


def test_a_reasoning_model_gets_its_extra_fields_and_a_yes_or_no_judge_is_told_to_ask_for_a_mark():
    mark = {"question": "Mark it from 0 to 10.", "scale": 10}
    with endpoint(lambda _: says("7")) as (vlm, requests):
        assert scores(load("judge", vlm=vlm | {"extra": {"reasoning_effort": "low"}}, **mark), ["a"]) == [0.7]
    assert requests[0]["reasoning_effort"] == "low"
    refusal = b'{"error": {"message": "max_tokens or model output limit was reached. Try a higher max_tokens."}}'
    with serve(lambda *_: (400, refusal)) as url, pytest.raises(RewardError, match="ask for a mark and set scale"):
        scores(load("judge", vlm=UNASKED | {"url": url, "retries": 0}), ["a"])
