"""Reward training of a few-step model: python -m benchmarks.distilled [STARTER]...

The SD miniature is distilled to two steps, each of which lands where ten of its own DDIM steps do (Salimans and Ho
2022). It is then trained on the race's `following` task. A stock pipeline draws every judged picture, in two steps.
"""

import argparse
import logging

import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline, EulerDiscreteScheduler

from benchmarks.methods import PROMPTS as ALL_PROMPTS
from benchmarks.miniatures import FOLDER, Miniature, train
from benchmarks.race import rewards
from benchmarks.race.judge import ASKED, verdict
from benchmarks.race.tasks import TASKS
from diffusion_rl.io.images import grid, labelled, save_png
from diffusion_rl.training.environment import keep_freed_memory

STEPS, TEACHER_STEPS = 2, 20
PATHS, UPDATES, BATCH = 1200, 500, 32


@torch.no_grad()
def teacher_examples(pipeline, text):
    """For each long step: its input, its timestep, and the clean latent with which one DDIM step gets to its end."""
    timesteps = torch.linspace(999, -1, TEACHER_STEPS + 1).long()
    signal = torch.cat([pipeline.scheduler.alphas_cumprod[timesteps[:-1]], torch.ones(1)])
    alpha, sigma = signal.sqrt(), (1 - signal).sqrt()
    states = [torch.randn(len(text), 4, 8, 8)]
    for step, t in enumerate(timesteps[:-1]):
        noise = pipeline.unet(states[-1], t, text).sample
        x0 = (states[-1] - sigma[step] * noise) / alpha[step]
        states.append(alpha[step + 1] * x0 + sigma[step + 1] * noise)
    stride = TEACHER_STEPS // STEPS
    for first in range(0, TEACHER_STEPS, stride):
        last = first + stride
        ratio = sigma[last] / sigma[first]
        target = (states[last] - ratio * states[first]) / (alpha[last] - ratio * alpha[first])
        yield states[first], timesteps[first].expand(len(text)), target, text


def distil(folder):
    torch.manual_seed(0)
    pipeline = DiffusionPipeline.from_pretrained(Miniature("sd").path)
    with torch.no_grad():
        text, _ = pipeline.encode_prompt(ALL_PROMPTS, "cpu", 1, False)
    examples = [example for _ in range(PATHS // len(text)) for example in teacher_examples(pipeline, text)]
    inputs, timesteps, targets, texts = (torch.cat(column) for column in zip(*examples, strict=True))
    optimizer = torch.optim.Adam(pipeline.unet.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, UPDATES, pct_start=0.1)
    for rows in torch.randint(len(inputs), (UPDATES, BATCH)):
        signal = pipeline.scheduler.alphas_cumprod[timesteps[rows], None, None, None]
        noise = pipeline.unet(inputs[rows], timesteps[rows], texts[rows]).sample
        x0 = (inputs[rows] - (1 - signal).sqrt() * noise) / signal.sqrt()
        optimizer.zero_grad()
        F.mse_loss(x0, targets[rows]).backward()
        optimizer.step()
        rates.step()
    pipeline.scheduler = EulerDiscreteScheduler.from_config(pipeline.scheduler.config, timestep_spacing="trailing")
    pipeline.save_pretrained(folder)


def sharpness(images):
    """The difference between neighbouring pixels, as a share of each picture's contrast."""
    edges = (images.diff(dim=2).square().mean((1, 2, 3)) + images.diff(dim=3).square().mean((1, 2, 3))).sqrt()
    return float((edges / images.std((2, 3)).norm(dim=1)).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starters", nargs="*", default=["critic_small"])
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    keep_freed_memory()
    if not (FOLDER / "mini-distilled").exists():
        distil(FOLDER / "mini-distilled")
    model = Miniature("distilled")
    before = model.draw(ASKED, steps=STEPS)
    rows = {"distilled": grid(before[:16], 16)}
    for starter in parser.parse_args().starters:
        changes = {
            "model": {"few_steps": STEPS},
            "sample": {"steps": None},
            "data": {"prompts": list(rewards.PROMPTS)},
            "trainer": {"rewards": [rewards.following], "sample": None},
        }
        export, _ = train(starter, model, changes)
        after = model.draw(ASKED, export, steps=STEPS)
        scores = [float(TASKS["following"].measure(images, ASKED).mean()) for images in (before, after)]
        quality = verdict(TASKS["following"], after, before)
        kept = sharpness(after) / sharpness(before)
        print(
            f"{starter}: score {scores[0]:.2f} to {scores[1]:.2f}; sharpness {kept:.0%}; "
            f"variety {quality.variety:.0%}; distance from real pictures {quality.distance:.0%}"
        )
        rows[starter] = grid(after[:16], 16)
    save_png(labelled(rows), FOLDER / "distilled.png")


if __name__ == "__main__":
    main()
