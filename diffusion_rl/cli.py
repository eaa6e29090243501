"""The `diffusion-rl` command. Each subcommand imports what it needs, so that `validate` never loads torch."""

import argparse
import json
import math
import os
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from diffusion_rl import limits
from diffusion_rl.commands.evaluate import Evaluation
from diffusion_rl.commands.preflight import check_files, check_has_config, check_model, check_run, check_sampling
from diffusion_rl.commands.resume import config_to_resume
from diffusion_rl.config.loading import check_overwrites_what_it_names, describe_plan, is_our_schema, load_config
from diffusion_rl.config.stage import Config
from diffusion_rl.config.starters import describe_starters, starter_file
from diffusion_rl.errors import InputError, RunError
from diffusion_rl.redaction import redact

if TYPE_CHECKING:
    from diffusion_rl.commands.configless import Configless

Request = TypeVar("Request")
_CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
_BINDING = {"OMP_PROC_BIND": "spread", "OMP_PLACES": "cores"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return 0 when it is done, 2 for bad input, or 1 when it failed."""
    args = _parser().parse_args(arguments)
    try:
        args.command(args)
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 1
    except Exception:
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    return 0


def _train(args: argparse.Namespace) -> None:
    if args.trial and (args.check or args.resume or args.overwrite):
        raise InputError("--trial runs in a folder of its own, so it takes no --check, --resume or --overwrite")
    if (args.file is None) == (args.config is None):
        raise InputError("give one config: a file, or the name of a starter")
    file = args.file or args.config
    config = load_config(file, args.overrides)
    if args.overwrite:
        check_overwrites_what_it_names(file, config)
    if args.check:
        processes = int(os.environ.get("WORLD_SIZE", "1"))
        print("\n\n".join(describe_plan(stage, processes) for stage in config.resolved_stages()))
    elif args.trial:
        _try(config, args.allow_pipe)
    else:
        _run(config, resume=args.resume, overwrite=args.overwrite, allow_pipe=args.allow_pipe)


def _resume(args: argparse.Namespace) -> None:
    config = config_to_resume(args.run, args.step, args.output, args.overrides)
    _run(config, resume=args.step is None, allow_pipe=args.allow_pipe)


def _run(config: Config, fitted: Callable[[], Config] | None = None, **options: bool) -> None:
    """`fitted` gives the config that is trained, once torch is there. Any page is served before that."""
    from diffusion_rl.page.server import serving

    check_files(config)
    with serving(config) as board:
        _start_torch()
        from diffusion_rl.commands.train import train

        train(fitted() if fitted else config, board, **options)


def _try(config: Config, allow_pipe: bool = False) -> None:
    check_files(config)
    _start_torch()
    from diffusion_rl.commands.trial import trial

    for measured in trial(config, allow_pipe):
        print(measured, end="\n\n")


def _start_torch(largest_kept_block: int = 32 * 2**20) -> None:
    if "torch" not in sys.modules and os.environ.get("RANK", "0") == "0":
        print("Loading torch and diffusers", file=sys.stderr)
    bind_threads()
    from diffusion_rl.training.environment import keep_freed_memory

    keep_freed_memory(largest_kept_block)


def _request(kind: type[Request], args: argparse.Namespace) -> Request:
    """A command's request, whose fields are named as its arguments are."""
    return kind(**{name: getattr(args, name) for name in kind.__annotations__})


def _run_configless(command: "Configless", is_trial: bool) -> None:
    if is_trial:
        _start_torch()
        _try(command.config(is_saved=False))
    else:
        _run(command.first, command.config)


def _steer(args: argparse.Namespace) -> None:
    from diffusion_rl.commands.steer import Steer, SteerRequest

    _run_configless(Steer(_request(SteerRequest, args), args.trial), args.trial)


def _teach(args: argparse.Namespace) -> None:
    from diffusion_rl.commands.teach import Teach, TeachRequest

    _run_configless(Teach(_request(TeachRequest, args)), args.trial)


def _merge(args: argparse.Namespace) -> None:
    _start_torch()
    from diffusion_rl.commands.merge import merge

    print(merge(args.loras, args.scales, args.output))


def _evaluate(args: argparse.Namespace) -> None:
    evaluation = _request(Evaluation, args)
    with redirect_stdout(sys.stderr):  # libraries print as they download
        # A set's features pile up, and would pin the larger activations that are freed around them.
        _start_torch(32 * 2**20 if args.run else 2**17)
        result = evaluation.scores()
    if os.environ.get("RANK", "0") == "0":
        print(_as_json(result) if args.json else _table(result))


def _as_json(result: dict[str, Any]) -> str:
    """JSON has no NaN, which is the standard error of one image."""
    return json.dumps({name: None if isinstance(x, float) and math.isnan(x) else x for name, x in result.items()})


def _table(result: dict[str, Any]) -> str:
    from diffusion_rl.commands.evaluate_run import labelled_rows

    rows = labelled_rows(result) if "summary" in result else result
    width = max(map(len, rows)) + 2
    lines = [name.ljust(width) + (f"{x:.6g}" if isinstance(x, float) else str(x)) for name, x in rows.items()]
    return "\n".join([*lines, "", result["summary"]] if "summary" in result else lines)


def _sample(args: argparse.Namespace) -> None:
    is_among_runs = Path(args.source).parent.is_dir() and "/" in args.source  # a hub id's owner is no folder here
    if not Path(args.source).is_file() and (is_among_runs or args.steps or Path(args.source).is_dir()):
        check_run(Path(args.source), args.steps)
    check_model(args.source, "SOURCE")
    check_sampling(args.prompts, args.count, len(args.images))
    _start_torch()
    from diffusion_rl.commands.sample import SampleRequest, sample

    _, grid = sample(_request(SampleRequest, args), args.output)
    print(grid)


def _export(args: argparse.Namespace) -> None:
    check_run(args.run, [args.step])
    from diffusion_rl.commands.export import ExportRequest, export

    print(export(_request(ExportRequest, args)))


def _validate(args: argparse.Namespace) -> None:
    problems = []
    for path in args.files:
        try:
            load_config(path)
            print(f"{path}: ok")
        except InputError as error:
            if is_our_schema(path):
                print(f"{path}: the configs' schema, which is passed over")
            else:
                problems.append(str(error))
    if problems:
        raise InputError("\nerror: ".join(problems))


def _starter(args: argparse.Namespace) -> None:
    print(starter_file(args.name).read_text("utf-8").rstrip() if args.name else describe_starters(args.all))


def _schema(_: argparse.Namespace) -> None:
    from diffusion_rl.config.schema import json_schema

    print(json.dumps(json_schema(), indent=1))


def _convert(args: argparse.Namespace) -> None:
    from diffusion_rl.config.dalle2 import convert

    config, notes = convert(args.file)
    print("\n".join(notes), file=sys.stderr)
    print(json.dumps(config, indent=2))


def _report(args: argparse.Namespace) -> None:
    for run in args.runs:
        check_has_config(run)
    from diffusion_rl.runs.report.pages import report

    print(report(args.runs, args.output))


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is neither a step's number nor best")
    return text if text == "best" else int(text)


def _scale(text: str) -> float:
    with suppress(ValueError):
        if abs(float(text)) <= limits.SCALE:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number from -{limits.SCALE} to {limits.SCALE}")


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(part.strip()) for part in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="diffusion-rl", description="Fine-tune diffusion models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, text: str) -> Any:
        subparser = commands.add_parser(function.__name__.lstrip("_"), help=text, description=text)
        subparser.set_defaults(command=function)
        subparser._negative_number_matcher = re.compile(r"-\.?\d")  # so that `--scale -1,1` is a value
        return subparser.add_argument

    many: dict[str, Any] = {"action": "append", "default": []}
    overrides: dict[str, Any] = many | {"dest": "overrides"}
    add = command(_steer, "Steer a model by your clicks, by a sentence or by example pictures. It needs no config.")
    add("model", type=os.path.expanduser, metavar="MODEL", help="a hub id, a folder, a .safetensors file or a run")
    add("--prompt", **many, dest="prompts", metavar="TEXT", help="what the model draws; may be repeated")
    add("--towards", metavar="TEXT", help="a sentence that the pictures should come to match")
    add("--liked", type=_path, metavar="DIR", help="pictures to move towards")
    add("--disliked", type=_path, metavar="DIR", help="pictures to move away from")
    add("--scores", type=_path, metavar="TABLE", help="a table with the columns file_name and score, or an earlier run")
    add("--ratings", type=_path, metavar="RUN", help="an earlier run's ratings")
    add("--page", action="store_true", help="serve the page as well; with none of the five above, it is served anyway")
    add("--host", metavar="ADDRESS", help="the address that the page listens on (default: 127.0.0.1)")
    add("--port", type=int, metavar="N", help="its port (default: any free one)")
    add("--public-url", metavar="URL", help="the address under which a proxy shows it")
    add("--output", type=_path, metavar="DIR", help="the run folder (default: a new one in runs)")
    add("--set", **overrides, metavar="KEY.PATH=VALUE", help="change a key of the config, such as trainer.strength")
    add("--trial", action="store_true", help="take a few updates in a scratch folder, and print their memory and time")

    add = command(_teach, "Teach a model one subject or style from a folder of pictures. It needs no config.")
    add("model", type=os.path.expanduser, metavar="MODEL", help="a hub id, a folder, a .safetensors file or a run")
    add("folder", type=_path, metavar="FOLDER", help="the pictures, with captions or without")
    add("--word", required=True, help="a rare word that will call it up, such as ohwx")
    add("--kind", metavar="TEXT", help="what the subject is, such as dog")
    add("--style", action="store_true", help="the pictures share a style, and no subject")
    add("--captioner", nargs="?", const=_CAPTIONER, metavar="MODEL", help="describe the pictures that have no caption")
    add("--output", type=_path, metavar="DIR", help="the run folder (default: a new one in runs)")
    add("--set", **overrides, metavar="KEY.PATH=VALUE", help="change a key of the config, such as train.max_steps")
    add("--trial", action="store_true", help="take a few updates in a scratch folder, and print their memory and time")

    add = command(_merge, "Join LoRAs into one that is exactly their sum.")
    add("loras", nargs="+", type=_path, metavar="LORA", help="an export, a run or a LoRA file")
    add("--scale", type=_list_of(_scale), dest="scales", default=[], metavar="S,S", help="one for each (default: 1)")
    add("--output", required=True, type=_path, metavar="DIR", help="a folder that holds no export yet")

    add = command(_train, "Train from a config.")
    add("file", nargs="?", metavar="FILE", help="a JSON or YAML file, or the name of a starter config")
    add("--config", metavar="FILE", help="the same")
    add("--set", **overrides, metavar="KEY.PATH=VALUE", help="change a key; the value is JSON, else a string")
    add("--check", action="store_true", help="validate, print the plan and stop")
    add("--trial", action="store_true", help="take a few updates in a scratch folder, and print their memory and time")
    add("--resume", action="store_true", help="continue the run in output_dir, if there is one")
    add("--overwrite", action="store_true", help="replace the run in output_dir")
    add("--allow-pipe", action="store_true", help="let pipe: URLs run their shell commands")

    add = command(_resume, "Continue a run from its own saved config, wherever its folder now is.")
    add("run", type=_path, metavar="RUN")
    add("--from", dest="step", type=int, metavar="STEP", help="start a new run from this kept step, with its state")
    add("--output", type=_path, metavar="DIR", help="the folder of that new run")
    add("--set", **overrides, metavar="KEY.PATH=VALUE", help="change a key, such as train.max_steps")
    add("--allow-pipe", action="store_true", help="let pipe: URLs run their shell commands")

    add = command(_evaluate, "Score a set of images, a run or an export.")
    add("--real", type=os.path.expanduser, metavar="SRC", help="a folder, shards, or saved statistics (.npz)")
    add("--fake", type=os.path.expanduser, metavar="SRC", help="likewise, for the generated images")
    add("--run", type=_path, metavar="DIR", help="a run folder, a checkpoint or an export")
    add("--features", metavar="NAME", help="inception (the default), a file of its weights, or a vision model")
    add(
        "--metrics",
        type=_list_of(str),
        metavar="LIST",
        help="of fid, kid, is, lpips and rewards' names (default: fid,kid)",
    )
    add("--reward", **many, dest="rewards", metavar="NAME|JSON", help="a reward to score; may be repeated")
    add("--samples", type=_positive, help="images to draw with --run")
    add("--seed", type=int, help="seed of KID's subsets (default: 0)")
    add(
        "--set",
        **overrides,
        metavar="KEY=VALUE",
        help="a metric's own key, such as kid_subset_size; with --run, also sample.steps or data.urls",
    )
    add("--save-stats", type=_path, metavar="FILE.npz", help="save the statistics of --real")
    add("--json", action="store_true", help="print one JSON object")
    add("--allow-pipe", action="store_true", help="let pipe: URLs run their shell commands")

    add = command(_sample, "Draw images from a run, a checkpoint, an export or a base model.")
    add("source", type=os.path.expanduser)
    add("--step", type=_list_of(_step), dest="steps", default=[], metavar="N,N", help="kept steps, each with a row")
    add("--scale", type=_list_of(_scale), dest="scales", default=[], metavar="S,S", help="likewise: 0 is the start")
    add("--prompt", **many, dest="prompts", metavar="TEXT", help="may be repeated")
    add("--image", **many, dest="images", type=_path, help="a picture to edit or to vary, or a .npy of embeddings")
    add("--encoder", metavar="NAME", help="the vision model that embeds --image, if the cascade names none")
    add("--count", type=_positive, help="images for each prompt or picture (default: 8 in all)")
    add("--seed", type=int, default=0)
    add("--output", type=_path, default=Path("samples"), metavar="DIR", help="default: samples")
    add("--set", **overrides, metavar="KEY=VALUE", help="a key of sample, one of the model's files, or train.precision")

    add = command(_export, "Export a kept checkpoint of a run.")
    add("run", type=_path, metavar="RUN", help="a run folder, one of its stages, or a checkpoint")
    add("--output", required=True, type=_path, metavar="DIR", help="a folder that holds no export yet")
    add("--step", type=_step, metavar="N|best", help="default: the step that the run itself exports")
    add(
        "--scale",
        type=_scale,
        default=1.0,
        metavar="S",
        help="0 is the starting model and 1 the trained one; 1.5 goes on",
    )
    add("--push", dest="repository", metavar="REPO", help="upload to the Hugging Face Hub; a new repository is private")
    add("--public", action="store_true", help="let --push upload to a public repository, or make a new one public")
    add("--set", **overrides, metavar="KEY=VALUE", help="model.pretrained, sample.previews or unet.lora.kohya_export")

    add = command(_report, "Rewrite a run's report.html, or compare several runs on one page.")
    add("runs", nargs="+", type=_path, metavar="RUN")
    add("--output", type=_path, metavar="FILE", help="default: the run's report.html, or comparison.html for several")

    command(_validate, "Check configs, without opening what they name.")("files", nargs="+", metavar="FILE")
    add = command(_starter, "Print a starter config to edit, or list the main ones.")
    add("name", nargs="?", metavar="NAME")
    add("--all", action="store_true", help="list every starter")
    command(_schema, "Print the config's JSON Schema.")
    command(_convert, "Print a DALLE2-pytorch decoder config as ours.")("file", type=_path)
    return parser


def bind_threads() -> None:
    """Give each of torch's threads its own core. Some virtual machines would leave them all on one.

    OpenMP reads its settings as torch is imported. Nothing is done on a machine with a GPU, among several
    processes, or where the user has any OpenMP setting of their own.
    """
    is_set_up = any(name.startswith(("OMP_", "GOMP_", "KMP_")) for name in os.environ) or "WORLD_SIZE" in os.environ
    if sys.platform != "linux" or "torch" in sys.modules or is_set_up or shutil.which("nvidia-smi"):
        return
    cores = os.sched_getaffinity(0)
    os.environ.update(_BINDING)
    import torch  # noqa: F401

    # OpenMP has bound this thread too. Data loaders and other children must inherit neither that nor the settings.
    os.sched_setaffinity(0, cores)
    for name in _BINDING:
        del os.environ[name]
