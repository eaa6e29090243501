"""`diffusion-rl steer` by clicks and by examples.

python -m benchmarks.taste clicks frog    # on the real CIFAR model; the ratings are model-labelled
python -m benchmarks.taste examples purple    # on the SD miniature
"""

import argparse
import io
import shutil

import torch
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from benchmarks import subjects
from benchmarks.methods import has_chosen_tint
from benchmarks.miniatures import FOLDER, Miniature
from diffusion_rl import cli
from diffusion_rl.functional.pictures import variety
from diffusion_rl.io.images import grid, labelled, save_png, to_pil
from tests.support.rating import browser, running, send, wait_for_round

ROUNDS, WRONG_SHARE = 12, 0.1
PROMPT, EXAMPLES, HELD_OUT = "a bag", 12, 128


def clicks(subject):
    """SigLIP rates in a browser, and a tenth of its answers are reversed."""
    run = FOLDER / f"clicks-{subject}"
    shutil.rmtree(run, ignore_errors=True)
    mistakes = torch.Generator().manual_seed(0)
    seen = 0
    command = running("steer", subjects.BASE, "--output", run, log=FOLDER / "clicks.txt")
    with browser() as context, command as (process, address):
        context.set_default_timeout(0)
        page = context.new_page()
        page.goto(address)
        for _ in range(ROUNDS):
            buttons = wait_for_round(page).all()
            files = [context.request.get(button.locator("img").evaluate("x => x.src")).body() for button in buttons]
            images = torch.stack([pil_to_tensor(Image.open(io.BytesIO(file))) for file in files]) / 255
            is_subject = subjects.classes(images) == subjects.CLASSES.index(subject)
            is_wrong = torch.rand(len(images), generator=mistakes) < WRONG_SHARE
            for row in (is_subject ^ is_wrong).nonzero().flatten():
                buttons[row].click()
            send(page)
            seen += len(images)
            print(f"{int(is_subject.sum())} of {len(images)}", flush=True)
        page.click("#finish")
        process.wait()
    figures, after = subjects.judge(run / "export", subject)
    return f"{subject}: {figures}; {seen} pictures seen", subjects.starting_pictures()[0], after


def shapes(images):
    """[1, N, 1, H, W]: the pictures without their tints."""
    return images.amax(1, keepdim=True)[None]


def examples(tint):
    """A dozen of the miniature's own bags of one tint are liked, and a dozen of its other bags are not."""
    model, folder = Miniature("sd"), FOLDER / "examples"
    shutil.rmtree(folder, ignore_errors=True)
    drawn = model.draw([f"a {tint} bag"] * 24 + [PROMPT] * 48, seed=1)
    is_liked = has_chosen_tint(drawn, tint)
    for name, images in {"liked": drawn[is_liked], "disliked": drawn[24:][~is_liked[24:]]}.items():
        (folder / name).mkdir(parents=True)
        for number, image in enumerate(to_pil(images[:EXAMPLES])):
            image.save(folder / name / f"{number}.png")
    folders = ["--liked", folder / "liked", "--disliked", folder / "disliked", "--output", folder / "run"]
    cli.main(list(map(str, ["steer", model.path, "--prompt", PROMPT, *folders, "--set", "sample.guidance_scale=1"])))
    before, after = (model.draw([PROMPT] * HELD_OUT, export) for export in (None, folder / "run/export"))
    shares = [has_chosen_tint(images, tint).float().mean() for images in (before, after)]
    kept = variety(shapes(after), shapes(before))
    return f"{tint}: from {shares[0]:.0%} to {shares[1]:.0%}; variety of shapes {kept:.0%}", before, after


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["clicks", "examples"])
    parser.add_argument("liked", help="a CIFAR class to click on, or the tint of the examples")
    arguments = parser.parse_args()
    figures, before, after = {"clicks": clicks, "examples": examples}[arguments.way](arguments.liked)
    print(figures)
    rows = {"before": grid(before[:32], 16), "after": grid(after[:32], 16)}
    save_png(labelled(rows), FOLDER / f"taste-{arguments.way}.png")


if __name__ == "__main__":
    main()
