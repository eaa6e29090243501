"""`rl_small` with and without its drift budget, over rewards and learning rates, as a stock pipeline sees the exports.

python -m benchmarks.budget [--models sd sd3] [--rewards jpeg redness following] [--factors 0.33 1 3 10]

An export is better if it gains two standard errors or more. It has collapsed if any prompt keeps less than half of its
variety or contrast, or has three times its grain. Without the budget, a run exports its last step.
"""

import argparse
import logging
from itertools import cycle, product
from typing import NamedTuple

import torch

import diffusion_rl
from benchmarks import classifiers, mini_sd
from benchmarks.miniatures import FOLDER, Miniature, train
from diffusion_rl.functional import pictures
from diffusion_rl.io.images import encode, grid, labelled, save_png, to_pil
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.training.environment import keep_freed_memory
from scripts.fashion_shards import ITEMS

STARTER = diffusion_rl.load_config("rl_small")
NO_BUDGET = {"drift_budget": None}


def jpeg(images, prompts):
    return torch.tensor([-len(encode(image, "jpeg", quality=95)) / 1000 for image in to_pil(images)])


def redness(images, prompts):
    return images[:, 0].mean((1, 2)) - images[:, 1:].mean((1, 2, 3))


class Task(NamedTuple):
    reward: object
    prompts: list
    guidance_scale: float
    seeds: int


TASKS = {
    "jpeg": Task(jpeg, STARTER.data.prompts, 5.0, 24),
    "redness": Task(redness, STARTER.data.prompts, 5.0, 24),
    "following": Task(
        classifiers.follows_prompt, [f"a {tint} {item}" for tint, item in zip(cycle(mini_sd.TINTS), ITEMS)], 1.0, 36
    ),
}


def draw(miniature, task, export=None):
    return miniature.draw(task.prompts * task.seeds, export, task.guidance_scale)


def has_collapsed(after, before):
    """Both are one prompt's pictures."""
    variety = pictures.variety(after[None], before[None])
    contrast = pictures.contrast(after).mean() / pictures.contrast(before).mean()
    grain = pictures.grain(after).mean() / pictures.grain(before).mean()
    return bool(variety < 0.5 or contrast < 0.5 or grain > 3)


def judge(task, after, before):
    prompts = task.prompts * task.seeds
    gains = task.reward(after, prompts) - task.reward(before, prompts)
    error = gains.std() / len(gains) ** 0.5
    now, start = (images.unflatten(0, (task.seeds, -1)).transpose(0, 1) for images in (after, before))
    collapsed = sum(map(has_collapsed, now, start))
    verdict = "collapsed" if collapsed else "better" if gains.mean() >= 2 * error > 0 else "no better"
    return (
        f"{verdict}; gain {gains.mean():+.3f} (standard error {error:.3f}); drift {pictures.drift(now, start):.2f}; "
        f"variety {pictures.variety(now, start):.0%}; {collapsed} of {len(now)} prompts collapsed"
    )


def run(miniature, task, factor, has_budget, seed):
    """The export, and how many of the watch's looks warned."""
    changes = {
        "seed": seed,
        "sample": {"guidance_scale": task.guidance_scale},
        "data": {"prompts": task.prompts},
        "trainer": {"rewards": [task.reward]} | ({} if has_budget else NO_BUDGET),
        "train": {"lr": factor * STARTER.train.lr, "export_best": has_budget},
    }
    export, _ = train("rl_small", miniature, changes)
    looks = RunFolder(export.parent).read_looks().values()
    return export, sum(bool(look["warnings"]) for look in looks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["sd", "sd3"], default=["sd", "sd3"])
    parser.add_argument("--rewards", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--factors", nargs="+", type=float, default=[1 / 3, 1, 3, 10], help="of the learning rate")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    keep_freed_memory()
    for model, reward in product(arguments.models, arguments.rewards):
        miniature, task = Miniature(model), TASKS[reward]
        before = draw(miniature, task)
        rows = {"before": grid(before[:20], 20)}
        for has_budget, factor in product((True, False), arguments.factors):
            name = f"{factor:.2g} x lr, {'budget' if has_budget else 'no budget'}"
            try:
                export, warnings = run(miniature, task, factor, has_budget, arguments.seed)
            except diffusion_rl.RunError as error:
                print(f"mini-{model}, {reward}, {name}: failed: {error}", flush=True)
                continue
            after = draw(miniature, task, export)
            print(f"mini-{model}, {reward}, {name}: {judge(task, after, before)}; {warnings} looks warned", flush=True)
            rows[name] = grid(after[:20], 20)
        save_png(labelled(rows), FOLDER / f"budget-{model}-{reward}.png")


if __name__ == "__main__":
    main()
