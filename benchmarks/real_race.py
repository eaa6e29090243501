"""Race five trainers on the real CIFAR model, from yes-or-no answers: python -m benchmarks.real_race airplane cat

The runs of the critic and of `sft` are those of `benchmarks.subjects`, which has the rater and the judges too. Each of
the others is judged when it has had as many scores as the critic, and again after as much time.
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


def judged(export, subject, steps):
    figures, images = subjects.judge(export, subject)
    return figures | {"answers": steps * SCORES_AN_UPDATE, "seconds": seconds_of(export)}, grid(images, 16)


def runs(subject):
    """Each result's name, figures and held-out pictures."""
    critic, sheet = subjects.result("critic", subject)
    yield "critic", critic, sheet
    yield "sft on the liked", *subjects.result("sft", subject)
    for name, starter in RIVALS.items():
        raw = subjects.config(starter, subject, FOLDER / f"real-{name}-{subject}", SHARED)
        steps = raw["train"]["max_steps"] = critic["answers"] // SCORES_AN_UPDATE
        export = diffusion_rl.train(raw, overwrite=True)
        yield f"{name}, as many scores", *judged(export, subject, steps)
        steps = raw["train"]["max_steps"] = max(steps, math.ceil(steps * critic["seconds"] / seconds_of(export)))
        export = diffusion_rl.train(raw, resume=True)
        yield f"{name}, as much time", *judged(export, subject, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="+", choices=subjects.CLASSES)
    arguments = parser.parse_args()
    keep_freed_memory()
    print("| Subject | Trainer | Scores | Seconds | SigLIP | ViT |\n|---|---|---|---|---|---|")
    for subject in arguments.subjects:
        rows = {"the starting model": grid(subjects.starting_pictures()[0][:16], 16)}
        for name, figures, sheet in runs(subject):
            cells = "{answers} | {seconds:.0f} | {SigLIP:.0%} | {ViT:.0%}".format(**figures)
            print(f"| {subject} | {name} | {cells} |", flush=True)
            rows[name] = sheet.crop((0, 0, sheet.width, sheet.height // 2 + 1))
        save_png(labelled(rows), FOLDER / f"real-race-{subject}.png")


if __name__ == "__main__":
    main()
