"""Check this package on your GPU, with no download: make gpu-check

It runs the CUDA tests, then trials of the full-size starters on random weights, and writes a table to send us.
"""

import argparse
import gc
import logging
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import diffusers
import torch

from benchmarks import full_size
from diffusion_rl.commands.trial import trial
from diffusion_rl.parallel.precision import has_bf16

HEADER = """\
| Starter | Compiled | Precision | Peak, GiB | Images and steps | Seconds an update | First `clip_fraction` |
|---|---|---|---|---|---|---|"""
GIB_FOR_EVERY_STARTER = 30


class Case(NamedTuple):
    starter: str
    precision: str = "auto"
    compile: bool = False


# What matters most comes first, since a slow card will not reach the end in time.
PRECISIONS = [Case("ddpo_aesthetic", precision) for precision in ("fp16", "bf16", "fp32")]
FIRST = [
    *PRECISIONS,
    Case("critic_sd15"),
    Case("critic_sdxl"),
    Case("critic_klein"),
    Case("critic_klein_edit"),
    Case("sft_kontext"),
    Case("rl_klein"),
    Case("rl_klein", compile=True),
    Case("rl_flux"),
    Case("rl_z_image"),
]
OTHERS = [Case(name) for name in full_size.STARTERS if all(name != case.starter for case in FIRST)]
CASES = [*FIRST, *OTHERS, Case("ddpo_aesthetic", compile=True)]
SMALL_CASES = [*PRECISIONS[1:], Case("sft_lora")]


class OutOfTime(BaseException):
    """It is no Exception, so that nothing takes it for a failure of the run."""


def out_of_time(*_):
    raise OutOfTime


def cuda_tests(seconds):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "4", "--tb=line", "--no-header"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return False, f"The tests did not end in {seconds:.0f} s:\n```\n{(late.stdout or b'').decode()}\n```"
    return result.returncode == 0, f"```\n{result.stdout[-6000:]}```"


def measure(case, small):
    with TemporaryDirectory(dir=".") as scratch, full_size.random_models():
        raw = full_size.shortened(case.starter, Path(scratch), small)
        sections = {"train": {"precision": case.precision, "compile": case.compile}}
        if case.starter == "ddpo_aesthetic" and not small:  # how much rounding clips depends on the steps' length
            sections |= {"sample": {"steps": 50, "previews": 0}, "trainer": {"timestep_fraction": 0.1}}
        config = full_size.validated(raw, **sections)
        (result,) = trial(config)
    work = f"{config.train.batch_size}, {config.sample.steps}"
    clipped = "" if result.first_clip_fraction is None else f"{result.first_clip_fraction:.3f}"
    return [result.precision, f"{result.peak_bytes / 2**30:.1f}", work, f"{result.seconds_an_update:.3g}", clipped]


def is_a_small_card():
    return torch.cuda.is_available() and torch.cuda.mem_get_info()[1] < GIB_FOR_EVERY_STARTER * 2**30


def rows(cases, small):
    """Each case's line of the table, and whether it went as it should."""
    for case in cases:
        try:
            cells, is_fine = measure(case, small), True
        except Exception as error:
            message = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".replace("|", "/")
            cells, is_fine = [case.precision, message], "out of memory" in message and is_a_small_card()
        yield f"| `{case.starter}` | {'yes' if case.compile else 'no'} | {' | '.join(cells)} |", is_fine
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


def machine():
    device = "CPU"
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        device = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    return f"{device}; {platform.platform()}; torch {torch.__version__}; diffusers {diffusers.__version__}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("starters", nargs="*", help="try only these")
    parser.add_argument("--minutes", type=float, default=9, help="stop after this long")
    parser.add_argument("--small", action="store_true", help="a few trials of a tiny model, which a CPU can run")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"))
    args = parser.parse_args(arguments)
    if not (args.small or torch.cuda.is_available()):
        parser.error("torch finds no GPU; see docs/hardware.md, or try --small")
    deadline = time.monotonic() + 60 * args.minutes
    cases = [Case(name) for name in args.starters] or (SMALL_CASES if args.small else CASES)
    if not (args.small or has_bf16(torch.device("cuda"))):
        cases = [case for case in cases if case.precision != "bf16"]
    passed, tests = (
        (True, "The CUDA tests were left out.") if args.small or args.starters else cuda_tests(30 * args.minutes)
    )

    reached = 0
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with args.output.open("w", buffering=1) as table:
        print(machine(), tests, HEADER, sep="\n\n", file=table)
        signal.signal(signal.SIGALRM, out_of_time)
        signal.setitimer(signal.ITIMER_REAL, max(0.001, deadline - time.monotonic()))
        try:
            for line, is_fine in rows(cases, args.small):
                print(line, file=table)
                print(line)
                passed = passed and is_fine
                reached += 1
        except OutOfTime:
            left = ", ".join(case.starter for case in cases[reached:])
            print(f"\nNot reached in time (see --minutes): {left}", file=table)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    print(f"wrote {args.output}")
    return 0 if passed and reached else 1


if __name__ == "__main__":
    logging.disable(logging.INFO)
    sys.exit(main())
