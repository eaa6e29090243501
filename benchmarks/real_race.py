"""Race four trainers on the real CIFAR model, from yes-or-no answers: python -m benchmarks.real_race airplane cat

The critic goes first. Each of the others is judged when it has had as many scores, and again after as much time.
The rater is SigLIP, and the judge an ImageNet classifier that no trainer sees.
"""

import argparse
import math

import diffusion_rl
from benchmarks import subjects
from benchmarks.miniatures import FOLDER
from diffusion_rl.io.images import grid, labelled, save_png
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.training.environment import keep_freed_memory

SCORES_AN_UPDATE = 16
# Otherwise each has its starter's settings.
SHARED = {
    "model": {"pretrained": subjects.BASE},
    "sample": {"batch_size": 16},
    "data": None,
    "trainer": {"samples_per_epoch": SCORES_AN_UPDATE},
    "train": {"epochs": None, "batch_size": SCORES_AN_UPDATE, "micro_batch_size": 8},
}
RIVALS = {"branch": "rl_small", "nft": "nft_small", "ddpo": "ddpo_classifier_small"}


def seconds_of(export):
    return RunFolder(export.parent).read_metrics()[-1]["seconds"]


def runs(subject):
    """Each result's name, export, scores and seconds."""
    subjects.asked.clear()
    raw = subjects.config("demo_critic", subject, FOLDER / f"real-critic-{subject}")
    export = diffusion_rl.train(raw, overwrite=True)
    scores, seconds = sum(subjects.asked), seconds_of(export)
    yield "critic", export, scores, seconds
    for name, starter in RIVALS.items():
        raw = subjects.config(starter, subject, FOLDER / f"real-{name}-{subject}", SHARED)
        steps = raw["train"]["max_steps"] = scores // SCORES_AN_UPDATE
        export = diffusion_rl.train(raw, overwrite=True)
        yield f"{name}, as many scores", export, steps * SCORES_AN_UPDATE, seconds_of(export)
        steps = raw["train"]["max_steps"] = max(steps, math.ceil(steps * seconds / seconds_of(export)))
        export = diffusion_rl.train(raw, resume=True)
        yield f"{name}, as much time", export, steps * SCORES_AN_UPDATE, seconds_of(export)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="+", choices=subjects.CLASSES)
    keep_freed_memory()
    start = subjects.starting_pictures()[0][: subjects.HELD_OUT]
    print(f"| Subject | Trainer | Scores | Seconds | Of {subjects.HELD_OUT} |\n|---|---|---|---|---|")
    for subject in parser.parse_args().subjects:
        print(f"| {subject} | the starting model | | | {subjects.seen_by_the_vit(start, subject)} |", flush=True)
        rows = {"the starting model": grid(start[:16], 16)}
        for name, export, scores, seconds in runs(subject):
            images = subjects.draw(export, subjects.HELD_OUT)
            print(f"| | {name} | {scores} | {seconds:.0f} | {subjects.seen_by_the_vit(images, subject)} |", flush=True)
            rows[name] = grid(images[:16], 16)
        save_png(labelled(rows), FOLDER / f"real-race-{subject}.png")


if __name__ == "__main__":
    main()
