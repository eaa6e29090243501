"""Scored pictures as the critic sees them, and what it makes of them."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl import limits
from diffusion_rl.critic.guide import Critic
from diffusion_rl.critic.steering import Steering
from diffusion_rl.critic.store import Round, Source
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.critic import (
    Observations,
    agreement,
    fit_critic,
    spread_within_groups,
    standardized,
    without_outliers,
)
from diffusion_rl.functional.pictures import thumbnails
from diffusion_rl.functional.randomness import generator
from diffusion_rl.io.images import decode_image, fitted
from diffusion_rl.models.editing import prompt_key
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.collection import Rewards

# A picture counts as liked from this many standard deviations above its prompt's mean, which is about the top 40%.
_LIKED_ADVANTAGE = 0.25


@dataclass(frozen=True, eq=False)
class Picture:
    """Its tensors are on the CPU. A picture from a checkpoint of format 2 has features or a latent, and not both."""

    prompt: str
    score: float
    """NaN if it has none."""
    source: Source
    copies: int = 0
    round: Hashable = None
    strength: float = 0.0
    """That of the guide that drew it."""
    has_its_own_prompt: bool = True
    """If not, it is not trained on, because one of several prompts was only lent to it."""
    features: Sequence[Tensor] = ()
    latent: Tensor | None = None
    thumbnail: Tensor | None = None
    reward: float = 0.0
    """What the run's other rewards make of a picture that a person rated."""

    @property
    def is_drawn(self) -> bool:
        return self.source in ("clicks", "reward", "model")


class Taste(NamedTuple):
    """All that the pool says."""

    critic: Critic
    pictures: list[Picture]
    """Those that a model can be trained on."""
    liked: set[Picture]
    scores: int
    agreement: float
    lead: float
    """How far the critic puts the liked pictures above the starting model's own."""
    variety: float
    """That of the liked pictures, as a share of that of the starting model's own."""


class _File(NamedTuple):
    """All that a picture's features depend on."""

    path: Path
    written_at: int
    prompt: str
    seed: tuple[str | int, ...]


class Pool:
    """The latest stored pictures. Each is read once. Every process calls every method, with the same arguments."""

    def __init__(self, steering: Steering, other_rewards: Rewards, click_weight: float = 1.0) -> None:
        """A rated picture scores `click_weight` if it was liked, plus what the `other_rewards` give it."""
        self.steering = steering
        self.other_rewards = other_rewards
        self.click_weight = click_weight
        self.pictures: list[Picture] = []
        self._measured: dict[_File, dict[str, Any]] = {}

    def read(
        self,
        rounds: Sequence[Round],
        prompts: Sequence[str],
        with_key: Callable[[str], str],
        others: Sequence[Picture] = (),
    ) -> None:
        """Hold the pictures of `rounds`, and the `others`. Those with no prompt are lent the `prompts` in turn."""
        lent_prompts = cycle(prompts)
        listed = {}
        for saved in rounds:
            index = saved.index
            for row, rating in enumerate(saved.ratings):
                prompt = next(lent_prompts) if rating.prompt is None else with_key(rating.prompt)
                score = math.nan if rating.value is None else rating.value
                is_its_own = rating.prompt is not None or len(prompts) == 1
                path = saved.folder / rating.file
                file = _File(path, path.stat().st_mtime_ns, prompt_key(prompt), (index.source, saved.draw, row))
                listed[file] = Picture(
                    prompt, score, index.source, index.copies, saved.folder, index.strength, is_its_own
                )
        latest = list(listed)[-limits.SCORED_PICTURES :]
        self._measure({file: listed[file] for file in latest if file not in self._measured})
        self._measured = {file: self._measured[file] for file in latest}
        self.pictures = [*others, *(replace(listed[file], **self._measured[file]) for file in latest)]

    @torch.no_grad()
    def _measure(self, unread: dict[_File, Picture]) -> None:
        steering = self.steering
        own = []
        for files in chunks(steering.processes.shard(list(unread)), steering.settings.batch_size):
            opened = [fitted(decode_image(file.path, str(file.path)), *steering.model.default_size) for file in files]
            images = torch.stack([pil_to_tensor(picture) for picture in opened]) / 255
            prompts = [unread[file].prompt for file in files]
            latents = steering.model.encode(images).mean
            generators = [generator(steering.seed, "features", *file.seed) for file in files]
            blocks = steering.features_of(latents, prompts, generators)
            is_rated = any(unread[file].source == "clicks" for file in files)
            rewards = self._rewards_of(images, prompts) if is_rated else [0.0] * len(files)
            for row, (latent, thumbnail) in enumerate(zip(latents.cpu(), thumbnails(images), strict=True)):
                features = [block[row] for block in blocks]
                own.append({"features": features, "latent": latent, "thumbnail": thumbnail, "reward": rewards[row]})
        measured = [row for theirs in steering.processes.gather_objects(own) for row in theirs]
        self._measured.update(zip(unread, measured, strict=True))

    def _rewards_of(self, images: Tensor, prompts: list[str]) -> list[float]:
        with self.other_rewards.scoring(Processes()) as scoring:
            scoring.submit(images, prompts)
            return (scoring.gather() @ self.other_rewards.weights).tolist()

    def fit(self) -> Taste | None:
        """None while no two pictures that can be compared have different scores."""
        scored = [picture for picture in self.pictures if not math.isnan(picture.score + picture.reward)]
        observed: list[Picture] = []
        liked: set[Picture] = set()
        targets, groups = [], []
        for scale, pictures in _by(scored, _scale_of).items():
            pictures += self._contrast(pictures)
            scores = self._tamed_scores(pictures)
            keys = _comparable(pictures)
            if spread_within_groups(scores, _numbered(keys)):
                observed += pictures
                targets.append(standardized(scores, _numbered(keys)))
                groups += [(scale, key) for key in keys]
                liked |= _standing_out(pictures, scores)
        if not observed:
            return None
        prompts = {prompt: number for number, prompt in enumerate(_by(observed, _prompt_of))}
        prompt_numbers = torch.tensor([prompts[picture.prompt] for picture in observed])
        observations = Observations(_stacked_features(observed), torch.cat(targets), _numbered(groups), prompt_numbers)
        features = self.steering.features
        critic = Critic(features, fit_critic(observations, features.views), prompts)
        own = [picture for picture in self.pictures if picture.is_drawn and picture.features and not picture.strength]
        own = own or observed
        unit = _spread(critic, own) or _spread(critic, observed) or 1.0
        critic = replace(critic, unit=unit)
        lead, variety = _lead(critic, liked, own), _pixel_spread(liked) / _pixel_spread(own)
        unscored = [picture for picture in self.pictures if picture.source == "model" and picture.features]
        if unscored and not any(picture.has_its_own_prompt for picture in liked):  # the critic's favourites stand in
            liked |= _standing_out(unscored, _values(critic, unscored))
        trainable = [picture for picture in self.pictures if picture.latent is not None and picture.has_its_own_prompt]
        ordered_pairs = agreement(critic.fit.predictions, observations.scores, observations.groups)
        return Taste(critic, trainable, liked, len(scored), ordered_pairs, lead, variety)

    def _contrast(self, pictures: list[Picture]) -> list[Picture]:
        """Examples that are all liked, or all disliked, are compared with the model's own pictures."""
        scores = {picture.score for picture in pictures}
        if pictures[0].source != "examples" or len(scores) > 1:
            return []
        (score,) = scores
        prompts = _by(pictures, _prompt_of)
        own = [picture for picture in self.pictures if picture.is_drawn and picture.features]
        others = [picture for picture in own if (picture.source, picture.score) != ("clicks", score)]
        return [replace(picture, score=1 - score, source="examples") for picture in others if picture.prompt in prompts]

    def _tamed_scores(self, pictures: list[Picture]) -> Tensor:
        """The scores of one scale, none of which is wild."""
        scores = torch.tensor([picture.score for picture in pictures], dtype=torch.float64)
        groups = _numbered(_comparable(pictures))
        if pictures[0].source != "clicks":
            return without_outliers(scores, groups)
        rewards = torch.tensor([picture.reward for picture in pictures], dtype=torch.float64)
        return self.click_weight * scores + without_outliers(rewards, groups)


def _prompt_of(picture: Picture) -> str:
    return picture.prompt


def _scale_of(picture: Picture) -> Hashable:
    """Pictures whose scores mean the same share this. An example means the same in every run."""
    return picture.source if picture.source == "examples" else (picture.source, picture.copies)


def _comparable(pictures: list[Picture]) -> list[Hashable]:
    """A key for each picture of one scale, which it shares with those whose scores can be compared with its own."""
    source = pictures[0].source
    if source == "clicks":  # a person's standard rises from round to round
        return [(picture.prompt, picture.round) for picture in pictures]
    if source == "table":  # which may give every picture a prompt of its own
        counts = Counter(picture.prompt for picture in pictures if picture.has_its_own_prompt)
        return [own.prompt if own.has_its_own_prompt and counts[own.prompt] > 1 else None for own in pictures]
    if source == "examples":  # whose prompts are only lent to them
        return [None] * len(pictures)
    return [picture.prompt for picture in pictures]


def _standing_out(pictures: list[Picture], scores: Tensor) -> set[Picture]:
    """Those that are well above their prompt's mean, or that have the best score of all."""
    keys = _comparable(pictures) if pictures[0].source == "table" else map(_prompt_of, pictures)
    is_liked = (standardized(scores, _numbered(keys)) > _LIKED_ADVANTAGE) | (scores == scores.max())
    return {picture for picture, flag in zip(pictures, is_liked, strict=True) if flag}


def _stacked_features(pictures: Sequence[Picture]) -> list[Tensor]:
    return [torch.stack(blocks) for blocks in zip(*(picture.features for picture in pictures), strict=True)]


def _values(critic: Critic, pictures: Sequence[Picture]) -> Tensor:
    return critic.values(_stacked_features(pictures), [picture.prompt for picture in pictures]).double()


def _spread(critic: Critic, pictures: list[Picture]) -> float:
    return spread_within_groups(_values(critic, pictures), _numbered(map(_prompt_of, pictures)))


def _lead(critic: Critic, liked: Iterable[Picture], own: list[Picture]) -> float:
    """Each liked picture is compared with the model's `own` of its prompt, or else with all of them."""
    usual = {prompt: float(_values(critic, same).mean()) for prompt, same in _by(own, _prompt_of).items()}
    overall = fmean(usual.values())
    return fmean(float(_values(critic, [picture])) - usual.get(picture.prompt, overall) for picture in liked)


def _pixel_spread(pictures: Iterable[Picture]) -> float:
    """A pixel's standard deviation among the pictures of a prompt. It is NaN if no prompt has two."""
    shown = [
        [own.thumbnail for own in same if own.thumbnail is not None] for same in _by(pictures, _prompt_of).values()
    ]
    variances = [float(torch.stack(same).var(0).mean()) for same in shown if len(same) > 1]
    return math.sqrt(fmean(variances)) if any(variances) else math.nan


def _by(pictures: Iterable[Picture], key: Callable[[Picture], Any]) -> dict[Any, list[Picture]]:
    parts: dict[Hashable, list[Picture]] = {}
    for picture in pictures:
        parts.setdefault(key(picture), []).append(picture)
    return parts


def _numbered(keys: Iterable[Hashable]) -> Tensor:
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])
