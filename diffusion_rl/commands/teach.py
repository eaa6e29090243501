"""`diffusion-rl teach`: an ordinary config for `sft` on one subject or style. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffusion_rl.commands.configless import Configless, free_folder
from diffusion_rl.config.stage import merge
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import example_files

if TYPE_CHECKING:
    from diffusion_rl.models.source import Source

# ai-toolkit's and diffusers' recipes take 500 to 2,000 updates of one picture, at the starters' rank and rate.
_UPDATES_A_PICTURE, _FEWEST_UPDATES, _MOST_UPDATES = 100, 500, 2000
_SMALL_MODELS_UPDATES = 360  # with four pictures in each, and a far higher rate


@dataclass(frozen=True)
class TeachRequest:
    model: str
    folder: Path
    word: str
    kind: str | None = None
    style: bool = False
    captioner: str | None = None
    output: Path | None = None
    overrides: Sequence[str] = ()


class Teach(Configless):
    name = "teach"

    def __init__(self, request: TeachRequest) -> None:
        if request.style == (request.kind is not None):
            raise InputError("give either --kind, such as --kind dog, or --style")
        self.pictures = len(example_files("FOLDER", str(request.folder)))
        subject: dict[str, Any] = {"word": request.word, "kind": request.kind, "style": request.style or None}
        if request.captioner:
            subject["captioner"] = {"type": "transformers", "model": request.captioner}
        own = {"data": {"type": "folder", "path": str(request.folder)}, "trainer": {"type": "sft", "subject": subject}}
        output = request.output or free_folder(request.model, request.word)
        super().__init__(request.model, output, own, request.overrides)

    def fitted(self, source: "Source", preset: dict[str, Any]) -> dict[str, Any]:
        from diffusion_rl.models.presets import is_small

        if not source.reads_text:
            raise InputError(f"{source.name} reads no text, so no word can call a subject up; try steer --liked")
        updates = max(_FEWEST_UPDATES, min(_UPDATES_A_PICTURE * self.pictures, _MOST_UPDATES))
        own: dict[str, Any] = {"data": {"buckets": True}, "train": {"max_steps": updates, "batch_size": 1}}
        if is_small(source):  # whose text encoder hardly tells a new word from none
            own["train"] = {"max_steps": _SMALL_MODELS_UPDATES}
            own["trainer"] = {"train_text_encoder": (source.listed("text_encoder") or "").startswith("CLIP")}
        return merge(preset, own)
