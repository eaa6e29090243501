"""A KL term in the trained window against an anchor at every noise level, on a run that is left to collapse.

python -m benchmarks.anchors
"""

import logging

from benchmarks.budget import TASKS, draw, judge
from benchmarks.miniatures import FOLDER, Miniature, train
from diffusion_rl.io.images import grid, labelled, save_png
from diffusion_rl.training.environment import keep_freed_memory

HOLDS = [
    {},
    *({"kl_weight": weight} for weight in (0.0003, 0.001, 0.003, 0.01)),
    *({"anchor_weight": weight} for weight in (0.03, 0.1, 0.3, 1)),
]


def main():
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    keep_freed_memory()
    miniature, task = Miniature("sd"), TASKS["jpeg"]
    before = draw(miniature, task)
    rows = {"before": grid(before[:20], 20)}
    for hold in HOLDS:
        changes = {"sample": {"guidance_scale": task.guidance_scale}, "trainer": hold, "train": {"epochs": 80}}
        export, _ = train("ddpo_fast_small", miniature, changes)
        after = draw(miniature, task, export)
        print(f"{hold}: {judge(task, after, before)}", flush=True)
        rows[str(hold)] = grid(after[:20], 20)
    save_png(labelled(rows), FOLDER / "anchors.png")


if __name__ == "__main__":
    main()
