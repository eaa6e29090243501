"""`diffusion-rl steer` on the SD miniature, with its own settings and so at guidance 5.

python -m benchmarks.taste clicks      # 96 clicks through the page, by a script that likes blue boots
python -m benchmarks.taste examples    # a dozen purple boots from Fashion-MNIST
python -m benchmarks.taste speed       # seconds until the page has pictures; nothing else may run meanwhile
"""

import argparse
import shutil
import time
from contextlib import chdir

import requests
import torch

import diffusion_rl
from benchmarks import mini_sd
from benchmarks.methods import has_chosen_tint
from benchmarks.miniatures import FOLDER, Miniature
from diffusion_rl.functional.pictures import variety
from diffusion_rl.io.images import grid, labelled, save_png, to_pil
from scripts.fashion_shards import read_fashion
from tests.support.rating import browser, make_lora, rate, running

PROMPT, BOOT = "a boot", 9
ROUNDS, EXAMPLES, HELD_OUT, GUIDANCE = 6, 12, 128, 5.0


def serving(model, run, seed):
    arguments = ["steer", model.path, "--prompt", PROMPT, "--output", run, f"--set=seed={seed}"]
    return running(*arguments, log=run.with_suffix(".txt"))


def clicks(model, run, seed):
    with browser() as context, serving(model, run, seed) as (_, address):
        page = context.new_page()
        page.goto(address)
        likes = [int(rate(page, lambda images: has_chosen_tint(images, "blue")).sum()) for _ in range(ROUNDS)]
        print(f"liked in each round: {likes}")
        if not any(likes):
            return
        page.set_default_timeout(600_000)
        with chdir(run):
            make_lora(page)
    judge(model, run, "blue")


def examples(model, run, seed):
    grey, labels = read_fashion("t10k")
    boots = torch.tensor(grey)[torch.tensor(labels) == BOOT][seed * EXAMPLES :][:EXAMPLES]
    purple = boots[:, None] / 255 * torch.tensor(mini_sd.TINTS["purple"]).view(3, 1, 1)
    liked = run.with_name(f"{run.name}-liked")
    for number, image in enumerate(to_pil(purple)):
        save_png(image, liked / f"{number}.png")
    diffusion_rl.steer(model.path, PROMPT, liked=liked, output=run, overrides=[f"seed={seed}"])
    judge(model, run, "purple")


def judge(model, run, tint):
    before, after = (model.draw([PROMPT] * HELD_OUT, export, GUIDANCE) for export in (None, run / "export"))
    first, last = (has_chosen_tint(images, tint).float().mean() for images in (before, after))
    shapes = variety(*(images.amax(1, keepdim=True)[None] for images in (after, before)))
    print(f"{tint}: from {first:.0%} to {last:.0%}, with {shapes:.0%} of the variety of shapes")
    save_png(labelled({"before": grid(before[:16], 16), "after": grid(after[:16], 16)}), run.with_suffix(".png"))


def speed(model, run, seed):
    with requests.Session() as session, serving(model, run, seed) as (_, address):
        session.trust_env = False

        def when(holds):
            state = {"version": ""}
            while not holds(state := session.get(f"{address}state?seen={state['version']}").json()):
                pass
            return time.perf_counter()

        def drawn(state, number):
            draft = state.get("draft")
            return len(draft["drawn"]) if draft and draft["number"] == number else 0

        loaded = when(lambda state: not state["status"].startswith(("Starting", "Loading")))
        print(f"the first picture: {when(lambda state: drawn(state, 0)) - loaded:.2f} s after the model has loaded")
        when(lambda state: drawn(state, 0) == 16)  # and it is sent at once, so that little is drawn ahead
        session.post(f"{address}actions/heart", json={"number": 0, "row": 0, "liked": True})
        sent = time.perf_counter()
        session.post(f"{address}actions/send", json={"number": 0})
        # Up to four were drawn ahead, so the fifth is surely guided by this send.
        print(f"the fifth steered picture: {when(lambda state: drawn(state, 1) >= 5) - sent:.2f} s after the send")
        print(f"the whole round: {when(lambda state: drawn(state, 1) == 16) - sent:.2f} s after it")


def main():
    ways = {way.__name__: way for way in (clicks, examples, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=ways)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for seed in range(arguments.seeds):
        run = FOLDER / f"taste-{arguments.way}-{seed}"
        shutil.rmtree(run, ignore_errors=True)
        ways[arguments.way](Miniature("sd"), run, seed)


if __name__ == "__main__":
    main()
