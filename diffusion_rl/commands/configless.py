"""What the commands with no config share: they write an ordinary one for the model, and train it."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from diffusion_rl import redaction
from diffusion_rl.commands.preflight import check_model
from diffusion_rl.config.base import EXPORT_MANIFEST
from diffusion_rl.config.loading import validate
from diffusion_rl.config.parsing import apply_override, read_json
from diffusion_rl.config.public import restored
from diffusion_rl.config.stage import Config, merge
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic
from diffusion_rl.runs.folder import RunFolder

if TYPE_CHECKING:
    from diffusion_rl.models.source import Source

log = redaction.logger(__name__)


class Configless(ABC):
    name: ClassVar[Literal["steer", "teach"]]
    """The command's, which its config file has too."""

    def __init__(self, model: str, output: Path, own: dict[str, Any], overrides: Sequence[str]) -> None:
        check_model(model, "MODEL")
        if RunFolder(output).is_a_run:
            raise InputError(f"--output {output} already holds a run; go on with `{RunFolder(output).resume_command}`")
        self.file = output / f"{self.name}.json"
        self.own = {"output_dir": str(output)} | _starting_point(model) | own
        self.overrides = overrides
        self.first = validate(Config, self._raw({}), self.name, is_new=True)
        """The config as far as it is known before the model has been looked at, which takes torch."""

    @abstractmethod
    def fitted(self, source: "Source", preset: dict[str, Any]) -> dict[str, Any]:
        """The settings that suit the model, given its family's. The command's own and the user's go over them."""

    def _fitted(self) -> dict[str, Any]:
        from diffusion_rl.models.few_steps import with_distillation
        from diffusion_rl.models.loading import open_source
        from diffusion_rl.models.presets import preset
        from diffusion_rl.training.environment import launched

        with launched() as parallel:
            source = open_source(self.first.model)
            settings = preset(source, self.name, parallel.device)
            distilled = with_distillation(self.first, source)
        settings = merge(settings, {"model": {"few_steps": distilled.model.few_steps}})
        if distilled.model.few_steps or self.first.sample.timesteps:
            sample = distilled.sample.model_dump(include={"sampler", "timesteps"}) | {"steps": None}
            own = {"sample": sample, "trainer": {"sample": None}, "scheduler": {"shift": distilled.scheduler.shift}}
            settings = merge(settings, own)
        if self.first.load:  # whose LoRA has its own shape
            settings["unet"]["lora"] = {}
        return {name: section for name, section in self.fitted(source, settings).items() if section}

    def _raw(self, settings: dict[str, Any]) -> dict[str, Any]:
        raw = json.loads(json.dumps(reduce(merge, [settings, self.own], {})))
        for assignment in self.overrides:
            apply_override(raw, assignment)
        return raw

    def config(self, is_saved: bool = True) -> Config:
        raw = self._raw(self._fitted())
        config = validate(Config, raw, self.name)
        if is_saved and os.environ.get("RANK", "0") == "0":
            if self.file.exists() and read_json(self.file).get("trainer", {}).get("type") != raw["trainer"]["type"]:
                raise InputError(f"{self.file} is not replaced; choose another --output")
            with atomic(self.file) as partial:
                partial.write_text(json.dumps(redaction.redact_config(raw), indent=2) + "\n")
            log.info("Config: %s", self.file)
        return config.located_in(self.file.absolute().parent)


def _starting_point(model: str) -> dict[str, Any]:
    """A run, or its LoRA's export, is gone on from: it names the base model, and its LoRA trains on."""
    export = RunFolder(model).export if RunFolder(model).is_a_run else Path(model)
    if not (export / EXPORT_MANIFEST).exists():
        if RunFolder(model).is_a_run:
            raise InputError(f"{model} has not exported yet; finish it with `{RunFolder(model).resume_command}`")
        return {"model": {"pretrained": model}}
    if (export / "model_index.json").exists():
        return {"model": {"pretrained": str(export)}}
    trained = restored(read_json(export / EXPORT_MANIFEST)["config"], export)
    files = ("pretrained", "config", "revision", "variant", "vae", "loras", "few_steps")
    sections = {
        "model": {name: trained["model"].get(name) for name in files},
        "scheduler": trained["scheduler"],
        "sample": {name: trained["sample"].get(name) for name in ("sampler", "timesteps")},
    }
    given = {name: {key: x for key, x in own.items() if x not in (None, [])} for name, own in sections.items()}
    return {name: own for name, own in given.items() if own} | {"load": {"path": str(export)}}


def free_folder(source: str, ending: str) -> Path:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("several processes need --output, or each could choose another folder")
    name = re.sub(r"\W+", "-", f"{Path(source).stem} {ending}").strip("-")
    folders = (Path("runs", name + (f"-{number}" if number > 1 else "")) for number in count(1))
    return next(folder for folder in folders if not folder.exists())
