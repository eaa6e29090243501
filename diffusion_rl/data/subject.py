"""The captions of one subject's pictures, the prompts that must stay as they were, and a look at the pictures."""

import re
from collections.abc import Sequence
from itertools import combinations, cycle
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.trainers import SubjectConfig
from diffusion_rl.data.examples import Example
from diffusion_rl.data.loading import to_inputs
from diffusion_rl.data.prompts import SIMPLE_ANIMALS
from diffusion_rl.functional.randomness import generator, randint
from diffusion_rl.io.images import grid, headed, labelled
from diffusion_rl.models.model import DiffusionModel

log = redaction.logger(__name__)

_THINGS = """man woman child house car boat bicycle chair table lamp cup bottle book bag hat coat dress shirt shoe cake
apple flower tree mountain beach forest city street kitchen castle""".split()  # noqa: SIM905
_COLOURS = ("red", "green", "blue", "yellow", "white", "black", "purple", "brown")
_MEDIA = ("a photo of", "a painting of", "a drawing of")
_SHEET_COLUMNS, _SHEET_SIDE, _SHEET_PICTURES = 6, 256, 60
_DUPLICATE_DISTANCE = 0.01  # the RMS difference of two pictures at 32 px
_LEAST_SHARE_OF_SIDE = 0.5


def with_word(caption: str, subject: SubjectConfig) -> str:
    """The word goes before the kind if the caption names that, and else the subject's prompt goes first."""
    if _pattern(subject.word).search(caption):
        return caption
    if not caption:
        return subject.prompt
    if subject.style:
        return f"{caption.rstrip('. ')}, in {subject.word} style"
    kind = _pattern(subject.noun).search(caption)
    if kind is None:
        return f"{subject.prompt}, {caption}"
    return f"{caption[: kind.start()]}{subject.word} {caption[kind.start() :]}"


def without_word(caption: str, subject: SubjectConfig) -> str:
    unstyled = re.sub(rf",? in {re.escape(subject.word)} style", "", caption)
    return " ".join(_pattern(subject.word).sub("", unstyled).split())


def _pattern(word: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.IGNORECASE)


def _variations(noun: str) -> list[str]:
    plain = f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"
    return [plain, *(f"a {colour} {noun}" for colour in _COLOURS), *(f"{medium} {plain}" for medium in _MEDIA)]


def near_prompts(subject: SubjectConfig, captions: Sequence[str]) -> list[str]:
    """Those that the subject would take over first. The plain kind is the most at risk, so it comes most often."""
    plain, *others = _variations(subject.noun)
    stripped = cycle(without_word(caption, subject) for caption in captions)
    return [prompt for other in others for prompt in (plain, next(stripped), other)]


def wide_prompts(seed: int) -> list[str]:
    """The empty prompt, and then many things, each plain or in a random colour or medium."""
    nouns = [*_THINGS, *SIMPLE_ANIMALS[:10]]
    rng = generator(seed, "wide prompts")
    varied = [_variations(noun) for noun in nouns]
    return ["", *(own[randint(len(own), rng)] for _ in range(2) for own in varied)]


def name_poor_pictures(examples: Sequence[Example]) -> None:
    """Warn of duplicates, and of pictures that are far smaller than the model's size. They have been decoded."""
    for example in examples:
        assert example.geometry and example.size
        height, width, *_ = example.geometry
        if min(height / example.size.height, width / example.size.width) < _LEAST_SHARE_OF_SIDE:
            log.warning(
                "%s is far too small, at %d x %d, so the model will learn its blur", example.name, width, height
            )
    small = {example.name: _shrunk(example, 32) for example in examples}
    for first, second in combinations(small, 2):
        if (small[first] - small[second]).square().mean().sqrt() < _DUPLICATE_DISTANCE:
            log.warning("%s is a duplicate of %s, so that picture counts twice", second, first)


def _shrunk(example: Example, side: int) -> Tensor:
    images = to_inputs([example]).images
    assert images is not None
    return torch.nn.functional.adaptive_avg_pool2d(images, side)


@torch.no_grad()
def sheet_of(examples: Sequence[Example], model: DiffusionModel) -> Image.Image:
    """The pictures as the model sees them, cropped and through its VAE, each under its name and its caption."""
    rows = {}
    for first in range(0, min(len(examples), _SHEET_PICTURES), _SHEET_COLUMNS):
        own = examples[first : first + _SHEET_COLUMNS]
        cells = torch.ones(_SHEET_COLUMNS, 3, _SHEET_SIDE, _SHEET_SIDE)
        for cell, example in zip(cells, own, strict=False):
            images = to_inputs([example]).images
            assert images is not None
            seen = model.decode(model.encode(images).mean).cpu()
            zoom = _SHEET_SIDE / max(seen.shape[2:])
            (shown,) = torch.nn.functional.interpolate(seen, scale_factor=zoom, mode="area")
            cell[:, : shown.shape[1], : shown.shape[2]] = shown
        headings = [f"{Path(example.name).name}: {example.caption}" for example in own]
        title = f"pictures {first + 1} to {first + len(own)} of {len(examples)}"
        rows[title] = headed(grid(cells, _SHEET_COLUMNS), headings + [""] * (_SHEET_COLUMNS - len(own)))
    return labelled(rows)
