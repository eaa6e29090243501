"""The critic on the real CIFAR model, towards a subject, from a model's yes-or-no answers.

python -m benchmarks.subjects bird ship dog [--set KEY=VALUE]...

The answers are SigLIP's choice among CIFAR's ten classes. It also classes 32 held-out seeds, which a stock pipeline
draws in 20 steps. Contrast is compared with that of the starting model's own pictures of the subject.
"""

import argparse
import time
from functools import cache, reduce

import torch
import torch.nn.functional as F
from diffusers import DDIMPipeline, DDIMScheduler
from safetensors.torch import load_file, save_file

import diffusion_rl
from benchmarks.miniatures import FOLDER
from diffusion_rl.config.parsing import apply_override, read_json
from diffusion_rl.config.stage import merge
from diffusion_rl.config.starters import STARTER_CONFIGS
from diffusion_rl.functional import pictures
from diffusion_rl.io.images import grid, labelled, save_png, to_uint8
from diffusion_rl.models.vision import load_vision
from diffusion_rl.parallel.precision import autocast, choose_dtype
from diffusion_rl.training.environment import keep_freed_memory

BASE = "google/ddpm-cifar10-32"
CLASSES = ["airplane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
HELD_OUT, KNOWN = 32, 128
# Yes-or-no answers say less than the demo's scores, so they get more of them, about better pictures, and more updates.
RECIPE = {
    "unet": {"lora": {"targets": "all"}},
    "trainer": {"first_scores": 72, "samples_per_epoch": 12, "updates_per_epoch": 5, "sample": {"steps": 8}},
    "train": {"max_steps": 55, "lr": 0.003},
}
asked = []


@cache
def _siglip():
    model = load_vision("google/siglip-base-patch16-224")
    with torch.no_grad():
        return model, F.normalize(model.embed_texts([f"a photo of a {name}" for name in CLASSES]))


def classes(images):
    model, texts = _siglip()
    with autocast(torch.device("cpu"), choose_dtype("auto", torch.device("cpu"))):
        features = torch.cat([model.features(batch) for batch in to_uint8(images).split(16)])
    return (F.normalize(features.float()) @ texts.T).argmax(1)


@diffusion_rl.reward
def is_a(images, prompts, subject):
    asked.append(len(images))
    return classes(images) == CLASSES.index(subject)


def draw(model, count):
    pipeline = DDIMPipeline.from_pretrained(model)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    torch.nn.Module.to(pipeline.unet, memory_format=torch.channels_last)
    batches = []
    for first in range(0, count, 16):
        seeds = [torch.Generator().manual_seed(10**6 + index) for index in range(first, first + 16)]
        with autocast(torch.device("cpu"), choose_dtype("auto", torch.device("cpu"))):
            batches.append(pipeline(16, seeds, 0.0, 20, use_clipped_model_output=True, output_type="np").images)
    return torch.cat([torch.from_numpy(batch) for batch in batches]).permute(0, 3, 1, 2).contiguous()


def starting_pictures():
    path = FOLDER / "cifar-start.safetensors"
    if not path.exists():
        images = draw(BASE, KNOWN)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({"images": images, "classes": classes(images)}, path)
    start = load_file(path)
    return start["images"], start["classes"]


def judge(export, subject):
    """A line of figures, and the held-out pictures."""
    start, start_classes = starting_pictures()
    was_it = start_classes == CLASSES.index(subject)
    images = draw(export, HELD_OUT)
    count = int((classes(images) == CLASSES.index(subject)).sum())
    contrast = pictures.contrast(images).mean() / pictures.contrast(start[was_it]).mean()
    variety = pictures.variety(images[None], start[was_it][None])
    figures = (
        f"from {was_it.float().mean():.0%} to {count} of {HELD_OUT}; contrast {contrast:.0%}; variety {variety:.0%}"
    )
    return figures, images


def config(starter, subject, folder, *changes):
    """The starter with the rater as its reward, and with nothing else that draws or asks."""
    task = {
        "output_dir": str(folder),
        "sample": {"previews": 0},
        "trainer": {"rewards": [{"type": is_a, "options": {"subject": subject}}]},
        "watch": False,
        "train": {"preview_every_steps": None, "preview_every_epochs": None, "export_best": None},
        "evaluate": None,
    }
    raw = reduce(merge, [task, *changes], read_json(STARTER_CONFIGS / f"{starter}.json"))
    del raw["$schema"]
    return raw


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="+", choices=CLASSES)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--name", default="subjects", help="of the picture and the run folders")
    arguments = parser.parse_args()
    keep_freed_memory()
    rows = {"the starting model": grid(starting_pictures()[0][:HELD_OUT], 16)}
    for subject in arguments.subjects:
        raw = config("demo_critic", subject, FOLDER / f"{arguments.name}-{subject}", RECIPE)
        for assignment in arguments.set:
            apply_override(raw, assignment)
        asked.clear()
        started = time.perf_counter()
        export = diffusion_rl.train(raw, overwrite=True)
        seconds = time.perf_counter() - started
        figures, images = judge(export, subject)
        print(f"{subject}: {figures}; {sum(asked)} answers; {seconds:.0f} s", flush=True)
        rows[subject] = grid(images, 16)
    save_png(labelled(rows), FOLDER / f"{arguments.name}.png")


if __name__ == "__main__":
    main()
