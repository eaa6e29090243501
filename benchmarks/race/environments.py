"""Where each contender runs, and the pipe to its worker."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from diffusers import StableDiffusionPipeline
from safetensors.torch import load_file, save_file

from benchmarks.miniatures import FOLDER
from benchmarks.race.rewards import PROMPTS

FLOW_FACTORY = "git+https://github.com/X-GenGroup/Flow-Factory@a0b2bc5"
OLD_LAYOUT = FOLDER / "mini-sd-old-layout"
# The command line tunes glibc's allocator, so every worker gets the same settings.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
# Each environment's Python, its worker, and the folders that it imports from.
WORKERS = {
    "ours": (sys.executable, "starters", ["."]),
    "trl": (".venv-trl/bin/python", "trl", ["."]),
    "flow-factory": (".venv-flow-factory/bin/python", "flow_factory", ["."]),
}


def _run(*command, **options):
    return subprocess.run(command, check=True, **options)


def install(environment, flow_factory_source):
    if environment == "trl" and not OLD_LAYOUT.exists():
        _write_old_layout()
    folder = Path(f".venv-{environment}")
    if environment == "ours" or (folder / "installed").exists():
        return
    _run(sys.executable, "-m", "venv", folder)
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
    if environment == "flow-factory":  # which runs on our own torch and diffusers
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
        _run(*pip, "--no-deps", flow_factory_source)
    _run(*pip, "--requirement", Path(__file__).with_name(f"{environment}-requirements.txt"))
    (folder / "installed").touch()


def _write_old_layout():
    """The first miniature as transformers 4 reads it, with an embedding by which the worker checks that it has."""
    pipeline = StableDiffusionPipeline.from_pretrained(FOLDER / "mini-sd")
    pipeline.save_pretrained(OLD_LAYOUT)
    tokenizer = OLD_LAYOUT / "tokenizer"
    shutil.rmtree(tokenizer)
    tokenizer.mkdir()
    pipeline.tokenizer.backend_tokenizer.model.save(str(tokenizer))
    settings = {"model_max_length": 77, "pad_token": pipeline.tokenizer.pad_token}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(settings))
    path = OLD_LAYOUT / "text_encoder/model.safetensors"
    renamed = {f"text_model.{name.removeprefix('text_model.')}": x.clone() for name, x in load_file(path).items()}
    save_file(renamed, path, {"format": "pt"})
    embedding, _ = pipeline.encode_prompt(next(iter(PROMPTS)), "cpu", 1, False)
    torch.save(embedding.detach(), OLD_LAYOUT / "embedding.pt")


class Worker:
    def __init__(self, environment):
        python, module, paths = WORKERS[environment]
        self.log = FOLDER / f"worker-{environment}-{os.getpid()}.log"
        variables = os.environ | ALLOCATOR | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        command = [python, "-P", "-m", f"benchmarks.race.workers.{module}"]
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(command, env=variables, text=True, **pipes)

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise RuntimeError(f"the worker stopped:\n{self.log.read_text()[-3000:]}")
        return json.loads(reply)

    def close(self):
        self.process.communicate()
        self.log.unlink()
