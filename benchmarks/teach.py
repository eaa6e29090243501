"""`diffusion-rl teach` on the SD miniature, with its anchor and without: python -m benchmarks.teach [SUBJECT]...

A subject is one Fashion-MNIST item in one tint, seen in a dozen places and lights. A stock pipeline draws each prompt
from held-out seeds, and a distance is that between the mean of those pictures and the mean of the dozen.
The settings were chosen on `boot` alone.
"""

import argparse
import shutil

import torch
from torchvision.transforms.v2.functional import pil_to_tensor

import diffusion_rl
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
DRAWING = {"count": SEEDS, "overrides": ["sample.steps=20"]}


def photos(kind):
    label, place, tint = SUBJECTS[kind]
    grey, labels = read_fashion("t10k")
    item = torch.tensor(grey)[torch.tensor(labels) == label][place] / 255
    shifts = [(down, across) for down in (-1, 0, 1) for across in (-2, -1, 0, 1)]
    lights = 0.8 + 0.2 * torch.rand(PICTURES, generator=torch.Generator().manual_seed(0))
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
    _new_token(model, kind, folder, real)


def _new_token(model, kind, folder, real):
    """Textual inversion changes no other prompt, so only its own is measured."""
    trainer = {"type": "textual_inversion", "tokens": [{"placeholder": "<ohwx>", "initializer": kind}]}
    data = {"type": "folder", "path": str(folder / "photos"), "caption": f"a <ohwx> {kind}"}
    config = {"output_dir": str(folder / "token"), "model": model.section, "data": data, "trainer": trainer}
    export = diffusion_rl.train(config | {"train": {"max_steps": 360}, "watch": False, "sample": {"previews": 0}})
    before, after = (
        torch.stack([pil_to_tensor(image) for image in diffusion_rl.sample(source, prompt, **DRAWING)]) / 255
        for source, prompt in ((model.path, f"a ohwx {kind}"), (export, data["caption"]))
    )
    left = (after.mean(0) - real.mean(0)).norm() / (before.mean(0) - real.mean(0)).norm()
    print(f"| {kind} | a new token alone | {1 - left:.0%} | 100% | 100% | 0 |", flush=True)
    save_png(grid(after[:PICTURES], PICTURES), folder / "token.png")


def _sheet(drawn):
    return grid(torch.cat([drawn[0, :6], drawn[1, :6], drawn[2:, :3].flatten(0, 1)]), PICTURES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", default=["bag", "dress"])
    print("| Subject | Run | Subject closes | Kind keeps | Others keep, at least | Their drift |")
    for subject in parser.parse_args().subjects:
        measure(subject, {"teach": [], "no anchor": ["--set", "trainer.subject.anchor_weight=0"]})
