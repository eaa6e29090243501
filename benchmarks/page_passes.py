"""The denoiser's passes that a person waits for on the page, with SDXL's settings: python -m benchmarks.page_passes

A tiny checkpoint in SDXL's layout stands in. A pass is one picture's, and the person sends each round at once.
"""

import json
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import diffusion_rl
from diffusion_rl.critic.features import Features
from diffusion_rl.models import presets
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.page.board import Board
from tests.support import tiny

passes = Counter()


def counting(owner, method, name):
    original = getattr(owner, method)

    def counted(self, x, *arguments):
        passes[name] += len(x)
        return original(self, x, *arguments)

    return patch.object(owner, method, counted)


def rating(add_picture):
    def added(board, draft, row, picture):
        add_picture(board, draft, row, picture)
        if len(board.drawn) in (1, len(draft.prompts)):
            print(f"round {draft.number}, picture {len(board.drawn)}: {json.dumps(passes)}")
        if len(board.drawn) < len(draft.prompts):
            return
        passes.clear()
        if draft.number:
            board.act(board.finish)
        else:
            board.act(lambda: board.heart(0, 0, liked=True))
            board.act(lambda: board.send(0))

    return added


if __name__ == "__main__":
    with (
        TemporaryDirectory() as folder,
        patch.object(presets, "is_small", lambda _: False),
        patch.object(Board, "add_picture", rating(Board.add_picture)),
        counting(DiffusionModel, "own_forward", "forward"),
        counting(Features, "of_pass", "backward"),
    ):
        tiny.sdxl(Path(folder, "model"))
        diffusion_rl.steer(Path(folder, "model"), "a cat", output=Path(folder, "run"))
