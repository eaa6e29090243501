"""What each trainer's small starter achieves on the two miniatures, as a stock pipeline sees it.

python -m benchmarks.methods [--models sd sd3] [--starters rl_small nft_small reward_backprop_small dpo_small]
"""

import argparse
import json
import logging
from itertools import product

import torch

from benchmarks import classifiers, mini_sd
from benchmarks.miniatures import FOLDER, Miniature, train
from diffusion_rl.io.images import grid, labelled, save_png, to_pil
from diffusion_rl.training.environment import keep_freed_memory
from scripts.fashion_shards import ITEMS, read_fashion

PROMPTS = [f"a {tint} {item}" for tint, item in product(mini_sd.TINTS, ITEMS)]
UNTINTED_PROMPTS = [f"a {item}" for item in ITEMS]
IMAGES, PAIRS = 600, 400
CHOSEN_TINT = "blue"


def change(before, after):
    """The means, and the standard error of the change seed by seed."""
    error = (after.float() - before.float()).std() / len(before) ** 0.5
    return f"{before.float().mean():.3f} to {after.float().mean():.3f} (standard error {error:.3f})"


def spread(images, prompt_count):
    """The pixels' standard deviation between the seeds of a prompt."""
    return images.unflatten(0, (-1, prompt_count)).var(0).mean().sqrt()


def following(starter, miniature, changes):
    """Reward one classifier's belief in the prompted item, and count how often the other sees it."""
    reward = {"type": "benchmarks.classifiers:follows_prompt"}
    export, rows = train(starter, miniature, changes | {"data": {"prompts": PROMPTS}, "trainer": {"rewards": [reward]}})
    prompts = PROMPTS * (IMAGES // len(PROMPTS))
    before, after = miniature.draw(prompts), miniature.draw(prompts, export)
    items = classifiers.prompted_items(prompts)
    judged = (classifiers.log_probabilities(classifiers.dense, images).argmax(1) == items for images in (before, after))
    rewards = (classifiers.follows_prompt(images, prompts) for images in (before, after))
    kept = spread(after, len(PROMPTS)) / spread(before, len(PROMPTS))
    return (
        before,
        after,
        f"judge {change(*judged)}; reward {change(*rewards)}; spread {kept:.0%}; {rows[-1]['seconds']:.0f} s",
    )


def write_pairs(folder):
    """Two different pictures of one item, with no tint in their prompt. The blue one is chosen."""
    folder.mkdir(parents=True, exist_ok=True)
    grey, labels = read_fashion("t10k")
    other_tints = [tint for tint in mini_sd.TINTS if tint != CHOSEN_TINT]
    with (folder / "metadata.jsonl").open("w") as metadata:
        for number in range(PAIRS):
            row, item = divmod(number, len(ITEMS))
            pictures = torch.tensor(grey[labels == item][2 * row : 2 * row + 2])[:, None] / 255
            tints = torch.tensor([mini_sd.TINTS[tint] for tint in (CHOSEN_TINT, other_tints[row % len(other_tints)])])
            names = {side: f"{number}-{side}.png" for side in ("chosen", "rejected")}
            for name, image in zip(names.values(), to_pil(pictures * tints[..., None, None]), strict=True):
                image.save(folder / name)
            print(json.dumps({"prompt": UNTINTED_PROMPTS[item], **names}), file=metadata)


def has_chosen_tint(images, tint=CHOSEN_TINT):
    tints = torch.tensor(list(mini_sd.TINTS.values()))
    nearest = torch.cosine_similarity(images.square().mean((2, 3)).sqrt()[:, None], tints, dim=2).argmax(1)
    return nearest == list(mini_sd.TINTS).index(tint)


def preferring(starter, miniature, changes):
    write_pairs(FOLDER / "pairs")
    export, rows = train(starter, miniature, changes | ({"trainer": {"beta": 100}} if miniature.is_flow else {}))
    prompts = UNTINTED_PROMPTS * 20
    before, after = miniature.draw(prompts), miniature.draw(prompts, export)
    ranked = f"held-out pairs ranked rightly {rows[-1]['validation/accuracy']:.3f}"
    blue = change(has_chosen_tint(before), has_chosen_tint(after))
    return before, after, f"{CHOSEN_TINT} {blue}; {ranked}; {rows[-1]['seconds']:.0f} s"


TASKS = {"rl_small": following, "nft_small": following, "reward_backprop_small": following, "dpo_small": preferring}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["sd", "sd3"], default=["sd", "sd3"])
    parser.add_argument("--starters", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--quantize", choices=["fp8", "int8", "nf4"], help="train over this base, and judge over fp32")
    parser.add_argument("--last", action="store_true", help="judge the last step, and not the watch's best")
    arguments = parser.parse_args()
    changes = {"model": {"quantize": arguments.quantize}} | (
        {"train": {"export_best": False}} if arguments.last else {}
    )
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    keep_freed_memory()
    for name, starter in product(arguments.models, arguments.starters):
        before, after, figures = TASKS[starter](starter, Miniature(name), changes)
        print(f"{starter} on mini-{name}: {figures}", flush=True)
        sheet = labelled({"before": grid(before[:20], 10), f"after {starter}": grid(after[:20], 10)})
        save_png(sheet, FOLDER / f"{starter}-{name}.png")


if __name__ == "__main__":
    main()
