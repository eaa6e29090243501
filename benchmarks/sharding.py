"""Each process's memory as whole-weight training is sharded over more CPU processes. Linux only.

python -m benchmarks.sharding [PROCESSES...]

The model is a Stable Diffusion 3 with a random transformer of some 300 million parameters, in bf16 files.
"""

import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import diffusers
import torch

import diffusion_rl
from diffusion_rl.parallel.strategy import own_part
from diffusion_rl.training.optimizer import Optimizer
from tests import tiny


def write_model(folder):
    tiny.sd3(folder)
    small = diffusers.SD3Transformer2DModel.load_config(folder / "transformer")
    wide = {"num_layers": 8, "num_attention_heads": 16, "attention_head_dim": 64, "caption_projection_dim": 1024}
    transformer = diffusers.SD3Transformer2DModel.from_config(small | wide)
    torch.nn.Module.to(transformer, torch.bfloat16).save_pretrained(folder / "transformer")
    return transformer.num_parameters()


def own_mib():
    """Without the files that are mapped, which the system shares and may drop."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def work(folder):
    """Load, take two updates, save a checkpoint and export."""
    figures, at_rest = {"peak": 0.0}, own_mib()

    def watch():
        while True:
            figures["peak"] = max(figures["peak"], own_mib() - at_rest)
            time.sleep(0.005)

    def counted(optimizer, *arguments, step=Optimizer.step):
        result = step(optimizer, *arguments)
        moments = [x for state in optimizer.inner.state.values() for x in state.values()]
        tensors = [*optimizer.parameters, *(x.grad for x in optimizer.parameters), *moments]
        figures["held"] = sum(own_part(x).untyped_storage().nbytes() for x in tensors) / 2**20
        return result

    threading.Thread(target=watch, daemon=True).start()
    Optimizer.step = counted
    config = {
        "output_dir": str(folder / "run"),
        "model": {"pretrained": str(folder / "model"), "t5_tokens": 4},
        "sample": {"previews": 0},
        "data": {"type": "shapes", "count": 8},
        "trainer": {"type": "sft"},
        "train": {"max_steps": 2, "batch_size": 8, "micro_batch_size": 8, "precision": "fp32", "sharding": "fsdp"},
    }
    diffusion_rl.train(config, overwrite=True)
    (folder / f"figures-{os.environ['RANK']}.json").write_text(json.dumps(figures))


def main(counts):
    with TemporaryDirectory() as scratch:
        print(f"{write_model(Path(scratch, 'model')):,} parameters")
        print("| Processes | Weights, gradients and optimiser, MiB | Peak, MiB |\n|---|---|---|")
        for count in counts:
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            command = [*torchrun, "--nproc-per-node", str(count), "-m", "benchmarks.sharding", scratch]
            subprocess.run(
                command, env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}, check=True
            )
            ranks = [json.loads(Path(scratch, f"figures-{rank}.json").read_text()) for rank in range(count)]
            held, peak = (max(rank[name] for rank in ranks) for name in ("held", "peak"))
            print(f"| {count} | {held:,.0f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(Path(sys.argv[1]))
    else:
        main([int(count) for count in sys.argv[1:]] or [1, 2, 4])
