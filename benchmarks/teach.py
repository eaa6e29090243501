"""`diffusion-rl teach` on the SD miniature, with its anchor and without: python -m benchmarks.teach [SUBJECT]...

A subject is one Fashion-MNIST item in one tint, seen in a dozen places and lights. A stock pipeline draws each prompt
from held-out seeds, and a distance is that between the mean of those pictures and the mean of the dozen.
The settings were chosen on `boot` alone.
"""

import argparse
import shutil

import torch

from benchmarks import mini_sd
from benchmarks.miniatures import FOLDER, Miniature
from diffusion_rl.cli import main as command
from diffusion_rl.functional.pictures import drift
from diffusion_rl.io.images import grid, labelled, save_png, to_pil
from scripts.fashion_shards import read_fashion

# Each kind's label, the place of its item among the test set's, and its tint.
SUBJECTS = {"boot": (9, 3, "purple"), "bag": (8, 5, "yellow"), "dress": (3, 7, "green")}
UNRELATED = ["a blue coat", "a red sneaker", "a trouser", "a white t-shirt"]
PICTURES, SEEDS, GUIDANCE = 12, 24, 5.0


def photos(kind):
    label, place, tint = SUBJECTS[kind]
    grey, labels = read_fashion("t10k")
    item = torch.tensor(grey)[torch.tensor(labels) == label][place] / 255
    item = torch.nn.functional.pad(item, [(32 - len(item)) // 2] * 4)
    source = torch.Generator().manual_seed(0)
    shifts = torch.randint(-2, 3, (PICTURES, 2), generator=source).tolist()
    lights = 0.8 + 0.2 * torch.rand(PICTURES, generator=source)
    views = torch.stack([light * item.roll(shift, (0, 1)) for shift, light in zip(shifts, lights, strict=True)])
    return views[:, None] * torch.tensor(mini_sd.TINTS[tint]).view(3, 1, 1)


def measure(kind, ways):
    model, real = Miniature("sd"), photos(kind)
    folder = FOLDER / "teach" / kind
    shutil.rmtree(folder, ignore_errors=True)
    for number, image in enumerate(to_pil(real)):
        save_png(image, folder / "photos" / f"{number}.png")
    prompts = [f"a ohwx {kind}", f"a {kind}", *UNRELATED]

    def draw(export=None):
        return model.draw([own for own in prompts for _ in range(SEEDS)], export, GUIDANCE).unflatten(0, (-1, SEEDS))

    def distances(drawn):
        return (drawn.mean(1) - real.mean(0)).flatten(1).norm(dim=1)

    start = draw()
    rows = {"the pictures": grid(real, PICTURES), f"before: {', '.join(prompts)}": _sheet(start)}
    for way, flags in ways.items():
        run = folder / way.replace(" ", "-")
        arguments = [model.path, folder / "photos", "--word", "ohwx", "--kind", kind, "--output", run, *flags]
        assert command(["teach", *map(str, arguments)]) == 0
        drawn = draw(run / "export")
        own, of_kind, *others = (distances(drawn) / distances(start)).tolist()
        moved = drift(drawn[2:], start[2:])
        print(f"| {kind} | {way} | {1 - own:.0%} | {of_kind:.0%} | {min(others):.0%} | {moved:.2f} |", flush=True)
        rows[way] = _sheet(drawn)
    save_png(labelled(rows), folder.with_suffix(".png"))


def _sheet(drawn):
    return grid(drawn[:, :2].flatten(0, 1), 2 * len(drawn))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", default=["bag", "dress"])
    print("| Subject | Run | Subject closes | Kind keeps | Others keep, at least | Their drift |")
    for subject in parser.parse_args().subjects:
        measure(subject, {"teach": [], "no anchor": ["--set", "trainer.subject.anchor_weight=0"]})
