"""A vision-language model's answer as a reward: yes or no, a mark, or the text that it reads."""

import json
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.rewards import PLACEHOLDER, JudgeConfig, OcrConfig
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import to_pil
from diffusion_rl.models.editing import fields_of, source_images, source_picture
from diffusion_rl.rewards.base import Reward
from diffusion_rl.rewards.captioners import NoAnswer, Shown, load_vlm

log = redaction.logger(__name__)


_TOLERATED_ANSWERS, _TOLERATED_SHARE = 16, 0.25

_NUMBER = r"-?\d+(?:\.\d+)?"
_LABELLED_NUMBER = rf"\b(?:score|mark|rating)\W*?[:=]\W*?({_NUMBER})"

_QUOTES = '"\u201c\u201d\u201e'  # straight, curly, and the low one that opens a German quotation
_QUOTED = re.compile(f"[{_QUOTES}]([^{_QUOTES}]*)[{_QUOTES}]")


def fill(question: str, prompt: str) -> str:
    """Replace the placeholders in one pass, so that braces in a prompt or a field stay text."""
    values = fields_of(prompt) | {"prompt": prompt}

    def replacement(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        value = values.get(name)
        if value is None:
            raise InputError(f'question has {{{name}}}, but the prompt "{prompt:.80}" has no field "{name}"')
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return PLACEHOLDER.sub(replacement, question)


def read_mark(answer: str, scale: int) -> float | None:
    """The last number with a label such as "Score:", or else the only number. None if it is not on the scale."""
    mention_of_scale = rf"(?:\b[01]\s*(?:to|-)|out of|/)\s*{scale}\b"
    text = re.sub(mention_of_scale, "", answer.lower())
    labelled = re.findall(_LABELLED_NUMBER, text)
    numbers = labelled[-1:] or re.findall(_NUMBER, text)
    if len(numbers) != 1:
        return None
    mark = float(numbers[0])
    return mark if 0 <= mark <= scale else None


class UnusableAnswers:
    """Counts the answers that hold no verdict, which score 0, and ends the run if they are many."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.answers = self.unusable = 0

    def scores(self, scores: list[float | None], problem: str) -> list[float]:
        self.answers += len(scores)
        if None in scores:
            if not self.unusable:
                log.warning("reward %s: %s; such answers score 0, and are counted", self.label, problem)
            self.unusable += scores.count(None)
        if self.unusable > max(_TOLERATED_ANSWERS, _TOLERATED_SHARE * self.answers):
            raise ValueError(f"{self.unusable} of its {self.answers} answers were unusable: {problem}")
        return [score or 0.0 for score in scores]


class Judge(Reward):
    def __init__(self, config: JudgeConfig) -> None:
        self.config = config
        one_token = config.vlm.model_copy(update={"max_tokens": 1})
        self.vlm = load_vlm(config.vlm if config.scale else one_token)
        self.unusable = UnusableAnswers(config.label)

    def check_prompt(self, prompt: str) -> None:
        fill(self.config.question, prompt)
        if self.config.show_source:
            source_picture(prompt)

    def __call__(self, images: Tensor, prompts: list[str]) -> list[float]:
        pictures: Sequence[Shown] = to_pil(images)
        if self.config.show_source:
            pictures = list(zip(to_pil(source_images(prompts)), to_pil(images), strict=True))
        questions = [fill(self.config.question, prompt) for prompt in prompts]
        if scale := self.config.scale:
            return self._shares_of_scale(self.vlm(pictures, questions), scale)
        answers = self.vlm.yes_or_no(pictures, questions)
        shares = [yes / (yes + no) if yes + no else None for yes, no in answers]
        return self.unusable.scores(shares, "a picture was refused, or its answer begins with neither yes nor no")

    def _shares_of_scale(self, answers: list[str], scale: int) -> list[float]:
        marks = [read_mark(answer, scale) for answer in answers]
        unclear = next((answer for answer, mark in zip(answers, marks, strict=True) if mark is None), "")
        problem = f"the answer {redaction.redact(unclear)!r:.200} holds no clear mark from 0 to {scale}"
        return self.unusable.scores([None if mark is None else mark / scale for mark in marks], problem)

    def to(self, device: torch.device) -> None:
        self.vlm.to(device)


def _comparable(text: str) -> str:
    return "".join(text.lower().split())


def _target(prompt: str) -> str:
    quoted = _QUOTED.search(prompt)
    target = _comparable(quoted[1]) if quoted else ""
    if not target:
        raise InputError(f'the prompt {prompt!r:.200} has no text in double quotes, as in: a sign that says "open"')
    return target


def _spelling_score(text: str, target: str) -> float:
    from torchmetrics.functional.text import edit_distance  # slow to import

    if target in text:
        return 1.0
    edits = float(edit_distance(text, target))
    return max(0.0, 1 - edits / len(target))


class Ocr(Reward):
    def __init__(self, config: OcrConfig) -> None:
        self.question = config.question
        self.reader = load_vlm(config.vlm)
        self.unusable = UnusableAnswers(config.label)

    def check_prompt(self, prompt: str) -> None:
        _target(prompt)

    def __call__(self, images: Tensor, prompts: list[str]) -> list[float]:
        targets = [_target(prompt) for prompt in prompts]
        texts = self.reader(to_pil(images), [self.question] * len(images))
        pairs = zip(texts, targets, strict=True)
        scores = [
            None if isinstance(text, NoAnswer) else _spelling_score(_comparable(text), target) for text, target in pairs
        ]
        return self.unusable.scores(scores, "a picture was refused, or vlm.max_tokens ran out before the answer")

    def to(self, device: torch.device) -> None:
        self.reader.to(device)
