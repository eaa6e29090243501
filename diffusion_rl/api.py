"""The Python functions. Each does what the command of its name does."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from PIL.Image import Image

from diffusion_rl import plugins
from diffusion_rl.commands import export as exporting
from diffusion_rl.commands import sample as sampling
from diffusion_rl.commands import train as training
from diffusion_rl.commands.evaluate import Evaluation
from diffusion_rl.commands.steer import Steer, SteerRequest
from diffusion_rl.config.loading import load_config, separate_rewards, validate
from diffusion_rl.config.stage import Config
from diffusion_rl.errors import InputError, RunError
from diffusion_rl.page.server import serving

Step = int | Literal["best"]

_IN_PYTHON = {
    r"`diffusion-rl resume [^`]*`( or --resume)?": "resume=True",
    r"--public-url": "public_url",
    r"--(resume|overwrite|public)\b": r"\1=True",
    r"--allow-pipe": "allow_pipe=True",
    r"--save-stats": "save_stats",
    r"--set ([\w.]+=\w+)": r'overrides=["\1"]',
    r"--set\b": "overrides",
    r"--(prompt|image|reward)\b": r"\1s",
    r"--(step|scale|output|push|encoder|count|real|fake|run|features|metrics|samples|seed)\b": r"\1",
    r"--(liked|disliked|scores|ratings|host|port)\b": r"\1",
}
_COMMAND = r"`?diffusion-rl (?!resume)[^`]*`?"
_IN_DOUBLE_QUOTES = r'"[^"\n]*"?'  # a long value is cut off before its closing quote
_OPTIONS_OF_A_PROMPT = r"(?<=: )--.* looks like another tool"  # as `check_prompt` quotes them
_QUOTED = re.compile(f"({_COMMAND}|{_IN_DOUBLE_QUOTES}|{_OPTIONS_OF_A_PROMPT})")
_NOT_IN_A_PATH = r"(?<![\w/-])"


@contextmanager
def _naming_arguments() -> Iterator[None]:
    """Messages name the command's flags. Here they get the arguments' names, except in what they quote."""
    try:
        yield
    except (InputError, RunError) as error:
        parts = _QUOTED.split(str(error))
        for flag, argument in _IN_PYTHON.items():
            parts[::2] = [re.sub(_NOT_IN_A_PATH + flag, argument, part) for part in parts[::2]]
        error.args = ("".join(parts),)
        raise


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _path(location: str | Path) -> Path:
    return Path(location).expanduser()


def train(
    config: Config | dict[str, Any] | str | Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    allow_pipe: bool = False,
) -> Path:
    """Run a config, a config file or a starter, and return its export folder.

    In a dict, a reward may be a function or a callable object, alone or as the `type` of its entry.
    `resume` continues the run in `output_dir` if there is one, `overwrite` replaces it, and `allow_pipe`
    lets `pipe:` URLs run their commands. Bad input raises InputError, and a failed run RunError.
    """
    raw, objects = separate_rewards(load_config(config) if isinstance(config, str | Path) else config)
    with _naming_arguments(), plugins.holding(objects):
        loaded = raw if isinstance(raw, Config) else validate(Config, raw, "config", is_new=True)
        with serving(loaded) as board:
            return training.train(loaded, board, resume=resume, overwrite=overwrite, allow_pipe=allow_pipe)


def steer(model: str | Path, prompts: str | Sequence[str] | None = None, **flags: Any) -> Path:
    """Steer a model with no config, and return the export folder. In a notebook, the page appears in the cell.

    The keywords are the command's flags, such as `towards`, `liked`, `public_url` and `output`; and `overrides`.
    """
    for name in flags.keys() & {"liked", "disliked", "scores", "ratings", "output"}:
        flags[name] = flags[name] and _path(flags[name])
    with _naming_arguments():
        command = Steer(SteerRequest(os.path.expanduser(model), _listed(prompts), **flags))
        with serving(command.first) as board:
            return training.train(command.config(), board)


def sample(
    source: str | Path,
    prompts: str | Sequence[str] | None = None,
    *,
    count: int | None = None,
    seed: int = 0,
    step: Step | Sequence[Step] | None = None,
    scale: float | Sequence[float] | None = None,
    images: str | Path | Sequence[str | Path] | None = None,
    encoder: str | None = None,
    overrides: Sequence[str] = (),
) -> list[Image]:
    """Draw from a run, a checkpoint, an export or a base model, by step, then by scale, then by prompt.

    Each image's `info` has its prompt and seed.
    """
    files = list(map(_path, _listed(images)))
    request = sampling.SampleRequest(
        str(_path(source)), _listed(prompts), files, encoder, count, seed, _listed(step), _listed(scale), overrides
    )
    with _naming_arguments():
        drawn, _ = sampling.sample(request, output=None)
    return drawn


def evaluate(
    run: str | Path | None = None,
    *,
    real: str | Path | None = None,
    fake: str | Path | None = None,
    metrics: str | Sequence[str] | None = None,
    rewards: Sequence[Any] = (),
    features: str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    save_stats: str | Path | None = None,
    overrides: Sequence[str] = (),
    allow_pipe: bool = False,
) -> dict[str, Any]:
    """Score a run, an export or a set of pictures. `rewards` may be names, config entries or functions."""
    raw, objects = separate_rewards({"evaluate": {"rewards": list(rewards)}})
    with _naming_arguments(), plugins.holding(objects):
        return Evaluation(
            run=_path(run) if run else None,
            real=os.path.expanduser(real) if real else None,
            fake=os.path.expanduser(fake) if fake else None,
            metrics=metrics.split(",") if isinstance(metrics, str) else metrics,
            rewards=raw["evaluate"]["rewards"],
            features=features,
            samples=samples,
            seed=seed,
            save_stats=_path(save_stats) if save_stats else None,
            overrides=overrides,
            allow_pipe=allow_pipe,
        ).scores()


def export(
    run: str | Path,
    output: str | Path,
    *,
    step: Step | None = None,
    scale: float = 1.0,
    push: str | None = None,
    public: bool = False,
    overrides: Sequence[str] = (),
) -> Path:
    """Export a kept step of a run into the folder `output`, and return that."""
    with _naming_arguments():
        exporting.export(exporting.ExportRequest(_path(run), _path(output), step, scale, push, public, overrides))
    return _path(output)
