"""Finding the guide's strength, by drawing a few fixed seeds at several."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_rl.critic.guide import Critic
from diffusion_rl.critic.pool import Taste
from diffusion_rl.critic.steering import Steering
from diffusion_rl.functional import pictures
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import generators_for

_STRENGTHS = (1.0, 2.0, 4.0, 8.0)
_PICTURES, _MOST_PROMPTS = 12, 6
# In the critic's unit. Training adds the liked pictures' own pull, so the guide need not come all the way.
_NEAR_ENOUGH = 1.0
_LEAST_RISE = 0.1
# As shares of the starting model's. The variety's is lowered where the liked pictures themselves have less.
_LEAST_VARIETY = 0.75
_LEAST_CONTRAST, _MOST_CONTRAST = 0.5, 1.5
_MOST_GRAIN = 2.0


class Choice(NamedTuple):
    strength: float
    reason: str


class _Drawing(NamedTuple):
    value: float
    """The critic's mean score."""
    thumbnails: Tensor
    """[prompts, seeds, 3, H, W]"""


def choose_strength(steering: Steering, taste: Taste, prompts: Sequence[str]) -> Choice:
    """Go up while the critic's score rises and the pictures stay sound, until they are about as good as the liked."""
    prompts = prompts[:_MOST_PROMPTS]
    start = _draw(steering, taste.critic, prompts, 0.0)
    aim = taste.lead - _NEAR_ENOUGH
    lower, lower_gain = 0.0, 0.0
    for strength in _STRENGTHS:
        drawing = _draw(steering, taste.critic, prompts, strength)
        gain = drawing.value - start.value
        if fault := _fault(drawing.thumbnails, start.thumbnails, taste.variety):
            return Choice(lower or strength / 2, f"at {strength:g} the pictures {fault}")
        if gain >= aim:
            between = lower + (strength - lower) * (aim - lower_gain) / (gain - lower_gain) if lower else strength
            return Choice(round(between, 1), "there the pictures come near to the liked ones")
        if lower and gain < lower_gain + _LEAST_RISE:
            return Choice(lower, f"at {strength:g} the critic's score rises no further")
        lower, lower_gain = strength, gain
    return Choice(lower, "that is the most that is tried")


@torch.no_grad()
def _draw(steering: Steering, critic: Critic, prompts: Sequence[str], strength: float) -> _Drawing:
    asked = [prompt for prompt in prompts for _ in range(_PICTURES // len(prompts))]
    own = []
    for rows in chunks(steering.processes.shard(range(len(asked))), steering.settings.batch_size):
        batch = [asked[row] for row in rows]
        generators = generators_for(rows, steering.seed, "strength")
        latents = steering.draw(batch, generators, critic, strength)
        values = critic.values(steering.features_of(latents, batch, generators), batch)
        own.append((values, pictures.thumbnails(steering.model.decode(latents))))
    parts = [part for theirs in steering.processes.gather_objects(own) for part in theirs]
    values, thumbnails = map(torch.cat, zip(*parts, strict=True))
    return _Drawing(float(values.mean()), thumbnails.unflatten(0, (len(prompts), -1)))


def _fault(now: Tensor, start: Tensor, liked_variety: float) -> str | None:
    contrast, grain = (
        measure(now.flatten(0, 1)).mean() / measure(start.flatten(0, 1)).mean()
        for measure in (pictures.contrast, pictures.grain)
    )
    if not contrast >= _LEAST_CONTRAST:  # NaN too
        return "go blank"
    if contrast > _MOST_CONTRAST:
        return "burn"
    if grain > _MOST_GRAIN:
        return "turn grainy"
    if pictures.variety(now, start) < _LEAST_VARIETY * min(1.0, liked_variety):
        return "grow alike"
    return None
