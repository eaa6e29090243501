"""What each trainer's small starter achieves on the two miniatures, as a stock pipeline sees it.

python -m benchmarks.methods [--models sd sd3] [--starters nft_small reward_backprop_small dpo_small]
"""

import argparse
import json
import logging
from itertools import product
from pathlib import Path

import torch
from diffusers import DiffusionPipeline

import diffusion_rl
from benchmarks import classifiers, mini_sd, mini_sd3
from diffusion_rl.config.loading import STARTER_CONFIGS
from diffusion_rl.config.parsing import read_json
from diffusion_rl.config.root import merge
from diffusion_rl.io.images import grid, labelled, save_png, to_pil
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.run.environment import keep_freed_memory
from scripts.fashion_shards import ITEMS, read_fashion

FOLDER = Path("runs/bench")
PROMPTS = [f"a {tint} {item}" for tint, item in product(mini_sd.TINTS, ITEMS)]
UNTINTED_PROMPTS = [f"a {item}" for item in ITEMS]
IMAGES, PAIRS = 600, 400
CHOSEN_TINT = "blue"


class Miniature:
    def __init__(self, name):
        self.name, self.path = name, FOLDER / f"mini-{name}"
        if not (FOLDER / "mini-sd").exists():
            mini_sd.make(FOLDER / "mini-sd")
        if not self.path.exists():
            mini_sd3.make(self.path, FOLDER / "mini-sd")
        self.is_flow = name == "sd3"
        self.section = {"pretrained": str(self.path)} | ({"t5_tokens": mini_sd3.FEW_T5_TOKENS} if self.is_flow else {})

    def draw(self, prompts, export=None, seed=10**6):
        """20 deterministic steps with no guidance."""
        absent = {"text_encoder_3": None, "tokenizer_3": None} if self.is_flow else {}
        pipeline = DiffusionPipeline.from_pretrained(self.path, **absent)
        pipeline.set_progress_bar_config(disable=True)
        if export:
            pipeline.load_lora_weights(export, weight_name="pytorch_lora_weights.safetensors")
            pipeline.fuse_lora()
            pipeline.unload_lora_weights()
        options = {"num_inference_steps": 20, "guidance_scale": 1.0, "output_type": "pt"}
        if self.is_flow:
            options["max_sequence_length"] = mini_sd3.FEW_T5_TOKENS
        source = torch.Generator().manual_seed(seed)
        batches = [prompts[start : start + 60] for start in range(0, len(prompts), 60)]
        return torch.cat([pipeline(batch, generator=source, **options).images for batch in batches])


def train(starter, miniature, changes):
    task = {
        "output_dir": str(FOLDER / f"{starter}-{miniature.name}"),
        "model": miniature.section,
        "sample": {"guidance_scale": 1.0, "previews": 0},
        "train": {"precision": "fp32", "preview_every_steps": None},
        "evaluate": None,
    }
    raw = merge(merge(read_json(STARTER_CONFIGS / f"{starter}.json"), task), changes)
    del raw["$schema"]
    export = diffusion_rl.train(raw, overwrite=True)
    return export, RunFolder(export.parent).read_metrics()


def change(before, after):
    """The means, and the standard error of the change seed by seed."""
    error = (after.float() - before.float()).std() / len(before) ** 0.5
    return f"{before.float().mean():.3f} to {after.float().mean():.3f} (standard error {error:.3f})"


def spread(images, prompt_count):
    """The pixels' standard deviation between the seeds of a prompt."""
    return images.unflatten(0, (-1, prompt_count)).var(0).mean().sqrt()


def following(starter, miniature):
    """Reward one classifier's belief in the prompted item, and count how often the other sees it."""
    reward = {"type": "benchmarks.classifiers:follows_prompt"}
    export, rows = train(starter, miniature, {"data": {"prompts": PROMPTS}, "trainer": {"rewards": [reward]}})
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


def has_chosen_tint(images):
    tints = torch.tensor(list(mini_sd.TINTS.values()))
    nearest = torch.cosine_similarity(images.square().mean((2, 3)).sqrt()[:, None], tints, dim=2).argmax(1)
    return nearest == list(mini_sd.TINTS).index(CHOSEN_TINT)


def preferring(starter, miniature):
    write_pairs(FOLDER / "pairs")
    export, rows = train(starter, miniature, {"trainer": {"beta": 100}} if miniature.is_flow else {})
    prompts = UNTINTED_PROMPTS * 20
    before, after = miniature.draw(prompts), miniature.draw(prompts, export)
    ranked = f"held-out pairs ranked rightly {rows[-1]['validation/accuracy']:.3f}"
    blue = change(has_chosen_tint(before), has_chosen_tint(after))
    return before, after, f"{CHOSEN_TINT} {blue}; {ranked}; {rows[-1]['seconds']:.0f} s"


TASKS = {"nft_small": following, "reward_backprop_small": following, "dpo_small": preferring}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["sd", "sd3"], default=["sd", "sd3"])
    parser.add_argument("--starters", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    keep_freed_memory()
    for name, starter in product(arguments.models, arguments.starters):
        before, after, figures = TASKS[starter](starter, Miniature(name))
        print(f"{starter} on mini-{name}: {figures}", flush=True)
        sheet = labelled({"before": grid(before[:20], 10), f"after {starter}": grid(after[:20], 10)})
        save_png(sheet, FOLDER / f"{starter}-{name}.png")


if __name__ == "__main__":
    main()
