"""The `diffusion-rl` command. Each subcommand imports what it needs, so that `validate` never loads torch."""

import argparse
import json
import math
import os
import shutil
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, get_args

from diffusion_rl.config.loading import (
    check_overwrites_what_it_names,
    describe_plan,
    load_config,
    starter_file,
    starter_names,
)
from diffusion_rl.config.parsing import apply_override, parse_json
from diffusion_rl.config.sections import Metric
from diffusion_rl.errors import InputError, RunError
from diffusion_rl.redaction import redact

_RUN_SECTIONS = ("model.", "data.", "trainer.", "evaluate.rewards.")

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
    config = load_config(args.config, args.set)
    if args.overwrite:
        check_overwrites_what_it_names(args.config, config)
    if args.check:
        processes = int(os.environ.get("WORLD_SIZE", "1"))
        print("\n\n".join(describe_plan(stage, processes) for stage in config.resolved_stages()))
        return
    bind_threads()
    from diffusion_rl.commands.train import train
    from diffusion_rl.commands.trial import trial
    from diffusion_rl.training.environment import keep_freed_memory

    keep_freed_memory()
    if not args.trial:
        train(config, resume=args.resume, overwrite=args.overwrite, allow_pipe=args.allow_pipe)
    elif trials := trial(config, args.allow_pipe):
        print("\n\n".join(map(str, trials)))


def _evaluate(args: argparse.Namespace) -> None:
    _check_evaluation_arguments(args)
    options = _evaluation_options(args)
    bind_threads()
    with redirect_stdout(sys.stderr):  # libraries print as they download
        from diffusion_rl.commands.evaluate_run import EvaluationRequest, evaluate_run
        from diffusion_rl.commands.evaluate_sets import evaluate_sets
        from diffusion_rl.training.environment import keep_freed_memory

        if args.run:
            keep_freed_memory()
            overrides = [assignment for assignment in args.set if assignment.startswith(_RUN_SECTIONS)]
            result = evaluate_run(EvaluationRequest(args.run, args.real, options, overrides, args.allow_pipe))
        else:
            keep_freed_memory(2**17)  # or the features that pile up would pin the activations freed around them
            result = evaluate_sets(args.real, args.fake, options, args.seed or 0, args.save_stats, args.allow_pipe)
    if os.environ.get("RANK", "0") == "0":
        # JSON has no NaN, which is the standard error of one image.
        result = {name: None if isinstance(x, float) and math.isnan(x) else x for name, x in result.items()}
        print(json.dumps(result) if args.json else _table(result))


def _check_evaluation_arguments(args: argparse.Namespace) -> None:
    if args.run:
        is_complete = not (args.fake or args.save_stats)
    elif args.save_stats:
        is_complete = bool(args.real)
    else:
        is_complete = bool(args.fake)
    if not is_complete:
        raise InputError(
            "give --real SRC --fake SRC, or --fake SRC --reward NAME, or --real SRC --save-stats FILE.npz, "
            "or --run RUN with or without --real SRC"
        )
    if args.run and args.seed is not None:
        raise InputError("--seed has no effect with --run, which uses the run's own held-out seeds")
    if args.samples and not args.run:
        raise InputError("--samples applies to --run alone; every image of a source is used")
    if args.save_stats and args.save_stats.suffix != ".npz":
        raise InputError(f"--save-stats {args.save_stats}: the name must end in .npz")
    if args.save_stats and os.path.lexists(args.save_stats):
        raise InputError(f"--save-stats {args.save_stats}: this file exists, and is not replaced; choose another name")


def _table(result: dict[str, Any]) -> str:
    width = max(map(len, result)) + 2
    lines = []
    for name, value in result.items():
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
        lines.append(name.ljust(width) + text)
    return "\n".join(lines)


def _evaluation_options(args: argparse.Namespace) -> dict[str, Any]:
    names = [name.strip() for name in (args.metrics or "").split(",") if name.strip()]
    metrics = [name.lower() for name in names if name.lower() in get_args(Metric)]
    rewards = [{"type": name} for name in names if name.lower() not in metrics]
    for text in args.reward:
        try:
            rewards.append(parse_json(text) if text.lstrip().startswith("{") else {"type": text})
        except ValueError as error:
            raise InputError(f"--reward {text}: {error}") from None
    options = {"features": args.features, "samples": args.samples, "rewards": rewards or None}
    options = {name: value for name, value in options.items() if value is not None}
    if names:
        options["metrics"] = metrics
    allowed: tuple[str, ...] = ("kid_", "is_", "lpips_", "inception_")
    if args.run:
        allowed += ("prompts", "sample.")
    for assignment in args.set:
        if args.run and assignment.startswith(_RUN_SECTIONS):
            continue
        if not assignment.startswith(allowed):
            raise InputError(
                f"--set {assignment.partition('=')[0]}: only the metrics' own keys apply, such as kid_subset_size"
            )
        apply_override(options, assignment)
    return options


def _sample(args: argparse.Namespace) -> None:
    bind_threads()
    from diffusion_rl.commands.sample import SampleRequest, sample
    from diffusion_rl.training.environment import keep_freed_memory

    keep_freed_memory()
    request = SampleRequest(
        args.source, args.output, args.prompt, args.image, args.encoder, args.count, args.seed, args.set
    )
    print(sample(request))


def _export(args: argparse.Namespace) -> None:
    from diffusion_rl.commands.export import ExportRequest, export

    print(export(ExportRequest(args.run, args.output, args.step, args.scale, args.push, args.public, args.set)))


def _validate(args: argparse.Namespace) -> None:
    problems = []
    for path in args.files:
        try:
            load_config(path)
            print(f"{path}: ok")
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\nerror: ".join(problems))


def _starter(args: argparse.Namespace) -> None:
    print(starter_file(args.name).read_text("utf-8").rstrip() if args.name else "\n".join(starter_names()))


def _schema(_: argparse.Namespace) -> None:
    from diffusion_rl.config.schema import json_schema

    print(json.dumps(json_schema(), indent=1))


def _convert(args: argparse.Namespace) -> None:
    from diffusion_rl.config.dalle2 import convert

    config, notes = convert(args.file)
    print("\n".join(notes), file=sys.stderr)
    print(json.dumps(config, indent=2))


def _report(args: argparse.Namespace) -> None:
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


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number from 0 to 1")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="diffusion-rl", description="Fine-tune diffusion models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, text: str) -> Any:
        subparser = commands.add_parser(function.__name__.lstrip("_"), help=text, description=text)
        subparser.set_defaults(command=function)
        return subparser.add_argument

    many: dict[str, Any] = {"action": "append", "default": []}
    add = command(_train, "Train from a config.")
    add("--config", required=True, metavar="FILE", help="a JSON file, or the name of a starter config")
    add("--set", **many, metavar="KEY.PATH=VALUE", help="change a key; the value is JSON, else a string")
    add("--check", action="store_true", help="validate, print the plan and stop")
    add("--trial", action="store_true", help="take a few updates in a scratch folder, and print their memory and time")
    add("--resume", action="store_true", help="continue the run in output_dir, if there is one")
    add("--overwrite", action="store_true", help="replace the run in output_dir")
    add("--allow-pipe", action="store_true", help="let pipe: URLs run their shell commands")

    add = command(_evaluate, "Score a set of images, a run or an export.")
    add("--real", type=os.path.expanduser, metavar="SRC", help="a folder, shards, or saved statistics (.npz)")
    add("--fake", type=os.path.expanduser, metavar="SRC", help="likewise, for the generated images")
    add("--run", type=_path, metavar="DIR", help="a run folder, a checkpoint or an export")
    add("--features", metavar="NAME", help="inception (the default), a file of its weights, or a vision model")
    add("--metrics", metavar="LIST", help="of fid, kid, is, lpips and rewards' names (default: fid,kid)")
    add("--reward", **many, metavar="NAME|JSON", help="a reward to score; may be repeated")
    add("--samples", type=_positive, help="images to draw with --run")
    add("--seed", type=int, help="seed of KID's subsets (default: 0)")
    add(
        "--set",
        **many,
        metavar="KEY=VALUE",
        help="a metric's own key, such as kid_subset_size; with --run, also sample.steps or data.urls",
    )
    add("--save-stats", type=_path, metavar="FILE.npz", help="save the statistics of --real")
    add("--json", action="store_true", help="print one JSON object")
    add("--allow-pipe", action="store_true", help="let pipe: URLs run their shell commands")

    add = command(_sample, "Draw images from a run, a checkpoint or an export.")
    add("source", type=_path)
    add("--prompt", **many, help="may be repeated")
    add("--image", **many, type=_path, help="for a cascade: a picture to vary, or a .npy of embeddings")
    add("--encoder", metavar="NAME", help="the vision model that embeds --image, if the cascade names none")
    add("--count", type=_positive, help="images for each prompt or picture (default: 8 in all)")
    add("--seed", type=int, default=0)
    add("--output", type=_path, default=Path("samples"), metavar="DIR", help="default: samples")
    add("--set", **many, metavar="KEY=VALUE", help="a key of sample, one of the model's files, or train.precision")

    add = command(_export, "Export a kept checkpoint of a run.")
    add("run", type=_path, metavar="RUN", help="a run folder, one of its stages, or a checkpoint")
    add("--output", required=True, type=_path, metavar="DIR", help="a folder that holds no export yet")
    add("--step", type=_step, metavar="N|best", help="default: the step that the run itself exports")
    add("--scale", type=_share, default=1.0, metavar="S", help="from 0, the starting model, to 1, the trained one")
    add("--push", metavar="REPO", help="upload to this repository of the Hugging Face Hub; a new one is private")
    add("--public", action="store_true", help="let --push upload to a public repository, or make a new one public")
    add("--set", **many, metavar="KEY=VALUE", help="model.pretrained, sample.previews or unet.lora.kohya_export")

    add = command(_report, "Rewrite a run's report.html, or compare several runs on one page.")
    add("runs", nargs="+", type=_path, metavar="RUN")
    add("--output", type=_path, metavar="FILE", help="default: the run's report.html, or comparison.html for several")

    command(_validate, "Check configs, without opening what they name.")("files", nargs="+", metavar="FILE")
    command(_starter, "Print a starter config to edit, or list them all.")("name", nargs="?", metavar="NAME")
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
