"""Text in the picture as a reward, scored as in Flow-GRPO (Liu et al. 2025)."""

import re

import torch
from torch import Tensor

from diffusion_rl.config.rewards import OcrConfig
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import to_pil
from diffusion_rl.rewards.base import Reward
from diffusion_rl.rewards.captioners import load_vlm

_QUOTES = '"\u201c\u201d\u201e'  # straight, curly, and the low one that opens a German quotation
_QUOTED = re.compile(f"[{_QUOTES}]([^{_QUOTES}]*)[{_QUOTES}]")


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

    def check_prompt(self, prompt: str) -> None:
        _target(prompt)

    def __call__(self, images: Tensor, prompts: list[str]) -> list[float]:
        targets = [_target(prompt) for prompt in prompts]
        texts = self.reader(to_pil(images), [self.question] * len(images))
        return [_spelling_score(_comparable(text), target) for text, target in zip(texts, targets, strict=True)]

    def to(self, device: torch.device) -> None:
        self.reader.to(device)
