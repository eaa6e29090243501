"""The critic on the real CIFAR model, towards each of its subjects, from a model's yes-or-no answers.

python -m benchmarks.subjects [SUBJECT]... [--way critic|sft|wrong|half]...

The recipe is `demo_critic`. The answers are SigLIP's choice among CIFAR's ten classes. A stock pipeline draws 32
held-out seeds from the export, which are classed by SigLIP and by a ViT that gave no answer. Variety and contrast are
shares of those of the starting model's own pictures of the subject. Results are kept, so a second call goes on.
"""

import argparse
import json
import time
from functools import cache, reduce

import torch
import torch.nn.functional as F
from diffusers import DDPMPipeline, DPMSolverMultistepScheduler
from PIL import Image
from safetensors.torch import load_file, save_file

import diffusion_rl
from benchmarks.miniatures import FOLDER
from diffusion_rl.config.parsing import read_json
from diffusion_rl.config.stage import merge
from diffusion_rl.config.starters import STARTER_CONFIGS
from diffusion_rl.functional import pictures
from diffusion_rl.io.images import grid, headed, labelled, save_png, to_pil, to_uint8
from diffusion_rl.models.vision import load_vision
from diffusion_rl.parallel.precision import autocast, choose_dtype
from diffusion_rl.training.environment import keep_freed_memory

BASE = "google/ddpm-cifar10-32"
CLASSES = ["airplane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
HELD_OUT, KNOWN, STEPS = 32, 256, 10
FIRST_SEEDS = 3
WRONG_SHARE = 0.1
# With the 96 pictures that it must draw, that is about as many passes of the denoiser as the critic takes.
SFT_UPDATES = 100
IMAGENET_CLASSES = {
    "airplane": [404, 895],
    "car": [436, 468, 511, 609, 627, 656, 661, 751, 817],
    "bird": [*range(7, 25), *range(80, 101), *range(127, 147)],
    "cat": range(281, 286),
    "deer": range(351, 354),  # ImageNet has only antelopes
    "dog": range(151, 269),
    "frog": range(30, 33),
    "horse": [339, 603],
    "ship": [403, 484, 510, 554, 625, 628, 724, 780, 814, 871, 914],
    "truck": [555, 569, 675, 717, 864, 867],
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
def is_a(images, prompts, subject, wrong_share=0.0):
    is_wrong = torch.rand(len(images), generator=torch.Generator().manual_seed(len(asked))) < wrong_share
    asked.append(len(images))
    return (classes(images) == CLASSES.index(subject)) ^ is_wrong


def seen_by_the_vit(images, subject):
    """How many images have their likeliest class, of those that CIFAR has, within the subject."""
    vit = load_vision("google/vit-base-patch16-224")
    with torch.no_grad():
        logits = torch.cat([vit(batch).logits for batch in images.split(16)])
    best = torch.stack([logits[:, list(classes)].amax(1) for classes in IMAGENET_CLASSES.values()], dim=1)
    return int((best.argmax(1) == list(IMAGENET_CLASSES).index(subject)).sum())


def draw(model, count):
    pipeline = DDPMPipeline.from_pretrained(model)
    pipeline.scheduler = DPMSolverMultistepScheduler.from_config(
        pipeline.scheduler.config, timestep_spacing="trailing", thresholding=True
    )
    pipeline.set_progress_bar_config(disable=True)
    torch.nn.Module.to(pipeline.unet, memory_format=torch.channels_last)
    batches = []
    for first in range(0, count, 16):
        seeds = [torch.Generator().manual_seed(10**6 + index) for index in range(first, first + 16)]
        with autocast(torch.device("cpu"), choose_dtype("auto", torch.device("cpu"))):
            batches.append(pipeline(16, seeds, STEPS, output_type="np").images)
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
    """The figures, and the held-out pictures."""
    start, start_classes = starting_pictures()
    was_it = start_classes == CLASSES.index(subject)
    images = draw(export, HELD_OUT)
    figures = {
        "start": float(was_it.float().mean()),
        "SigLIP": float((classes(images) == CLASSES.index(subject)).float().mean()),
        "ViT": seen_by_the_vit(images, subject) / HELD_OUT,
        "variety": pictures.variety(images[None], start[was_it][None]),
        "contrast": float(pictures.contrast(images).mean() / pictures.contrast(start[was_it]).mean()),
    }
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


def sft_on_the_liked(subject, folder):
    """The obvious method: 96 of the starting model's pictures are rated, and it is trained on the liked ones."""
    images, known_classes = (column[-96:] for column in starting_pictures())
    asked.append(len(images))
    liked = folder.with_name(f"{folder.name}-liked")
    for number, image in enumerate(to_pil(images[known_classes == CLASSES.index(subject)])):
        save_png(image, liked / f"{number}.png")
    changes = {
        "trainer": {"type": "sft"},
        "data": {"type": "folder", "path": str(liked), "preprocessing": [{"type": "RandomHorizontalFlip"}]},
        "watch": None,
        "train": {"max_steps": SFT_UPDATES, "lr": 1e-3},
    }
    return config("demo_critic", subject, folder, changes)


def config_of(way, subject, folder):
    if way == "sft":
        return sft_on_the_liked(subject, folder)
    raw = config("demo_critic", subject, folder, {"trainer": {"rounds": 1}} if way == "half" else {})
    if way == "wrong":
        raw["trainer"]["rewards"][0]["options"]["wrong_share"] = WRONG_SHARE
    return raw


def result(way, subject):
    """The figures of one run, and its pictures."""
    folder = FOLDER / "subjects" / f"{way}-{subject}"
    record, picture = folder.with_suffix(".json"), folder.with_suffix(".png")
    if not record.exists():
        asked.clear()
        raw = config_of(way, subject, folder)
        started = time.perf_counter()
        export = diffusion_rl.train(raw, overwrite=True)
        costs = {"answers": sum(asked), "seconds": time.perf_counter() - started}
        figures, images = judge(export, subject)
        save_png(grid(images, 16), picture)
        record.write_text(json.dumps(figures | costs))
    return json.loads(record.read_text()), Image.open(picture)


def first_seeds(rows):
    """A column of the first seeds for each row."""
    side = next(iter(rows.values())).width // 16
    sheet = Image.new("RGB", (len(rows) * side + 2, FIRST_SEEDS * side + 2), "white")
    for column, row in enumerate(rows.values()):
        for seed in range(FIRST_SEEDS):
            sheet.paste(row.crop((seed * side, 0, (seed + 1) * side, side)), (column * side, seed * side))
    return headed(sheet, ["at the start", *list(rows)[1:]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", default=CLASSES)
    parser.add_argument("--way", action="append", choices=["critic", "sft", "wrong", "half"])
    arguments = parser.parse_args()
    keep_freed_memory()
    shares = ["start", "SigLIP", "ViT", "variety", "contrast"]
    print(" | ".join(["way", "subject", *shares, "answers", "seconds"]))
    for way in arguments.way or ["critic"]:
        rows = {"the starting model": grid(starting_pictures()[0][:16], 16)}
        for subject in arguments.subjects:
            figures, picture = result(way, subject)
            cells = [*(f"{figures[name]:.0%}" for name in shares), str(figures["answers"]), f"{figures['seconds']:.0f}"]
            print(" | ".join([way, subject, *cells]), flush=True)
            rows[subject] = picture.crop((0, 0, picture.width, picture.height // 2 + 1))
        save_png(labelled(rows), FOLDER / f"subjects-{way}.png")
        save_png(first_seeds(rows), FOLDER / f"subjects-{way}-first.png")


if __name__ == "__main__":
    main()
