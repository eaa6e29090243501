"""What the commands with no config share: they write an ordinary one for the model, and train it."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from diffusion_rl import redaction
from diffusion_rl.commands.preflight import check_model
from diffusion_rl.config.loading import validate
from diffusion_rl.config.parsing import apply_override, read_json
from diffusion_rl.config.stage import Config, merge
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic
from diffusion_rl.runs.folder import RunFolder

if TYPE_CHECKING:
    from diffusion_rl.models.source import Source

log = redaction.logger(__name__)


class Configless(ABC):
    name: ClassVar[str]
    """The command's, which its config file has too."""

    def __init__(self, model: str, output: Path, own: dict[str, Any], overrides: Sequence[str]) -> None:
        check_model(model, "MODEL")
        if RunFolder(output).is_a_run:
            raise InputError(f"--output {output} already holds a run; go on with `{RunFolder(output).resume_command}`")
        self.file = output / f"{self.name}.json"
        self.own = {"output_dir": str(output), "model": {"pretrained": model}} | own
        self.overrides = overrides
        self.first = validate(Config, self._raw({}), self.name)
        """The config as far as it is known before the model has been looked at, which takes torch."""

    @abstractmethod
    def fitted(self) -> dict[str, Any]:
        """The settings that suit the model. The command's own and the user's go over them."""

    def source(self) -> "Source":
        from diffusion_rl.models.loading import open_source

        return open_source(self.first.model)

    def _raw(self, settings: dict[str, Any]) -> dict[str, Any]:
        raw = json.loads(json.dumps(reduce(merge, [settings, self.own], {})))
        for assignment in self.overrides:
            apply_override(raw, assignment)
        return raw

    def config(self, is_saved: bool = True) -> Config:
        raw = self._raw(self.fitted())
        config = validate(Config, raw, self.name)
        if is_saved and os.environ.get("RANK", "0") == "0":
            if self.file.exists() and read_json(self.file).get("trainer", {}).get("type") != raw["trainer"]["type"]:
                raise InputError(f"{self.file} is not replaced; choose another --output")
            with atomic(self.file) as partial:
                partial.write_text(json.dumps(redaction.redact_config(raw), indent=2) + "\n")
            log.info("Config: %s", self.file)
        return config.located_in(self.file.absolute().parent)


def free_folder(source: str, ending: str) -> Path:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("several processes need --output, or each could choose another folder")
    name = re.sub(r"\W+", "-", Path(source).stem).strip("-") or "model"
    folders = (Path("runs", f"{name}-{ending}" + (f"-{number}" if number > 1 else "")) for number in count(1))
    return next(folder for folder in folders if not folder.exists())
