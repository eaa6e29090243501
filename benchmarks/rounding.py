"""How many of DDPO's terms a GPU's rounding alone would clip, emulated on a CPU.

python -m benchmarks.rounding [MODEL]

`ddpo_aesthetic` draws a few images and replays half of their steps with the same weights, so every ratio should be 1.
On a GPU the two passes use other kernels, which add in another order. Here each product is computed in fp32, disturbed
in its last digits, and rounded to half precision. Without MODEL it is Stable Diffusion 1.4 with random weights, at 256
pixels.
"""

import logging
import sys
from contextlib import nullcontext
from itertools import islice
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from benchmarks import full_size
from diffusion_rl import load_config
from diffusion_rl.config.stage import as_json
from diffusion_rl.parallel import precision
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.strategy import Replicated
from diffusion_rl.training.build import prepare_trainer

PRODUCTS = {F.linear, F.conv2d, F.scaled_dot_product_attention}
NORMS = {F.group_norm, F.layer_norm}
SUMMING_ERROR = 1e-6


class GpuArithmetic(TorchFunctionMode):
    """CUDA's autocast: products in half precision, and norms in fp32."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function not in PRODUCTS | NORMS or not torch.is_autocast_enabled("cpu"):
            return function(*arguments, **options)
        dtype = torch.get_autocast_dtype("cpu") if function in PRODUCTS else torch.float32
        arguments, options = tree_map_only(torch.Tensor, lambda x: x.to(dtype).float(), (arguments, options))
        with torch.autocast("cpu", enabled=False):
            exact = function(*arguments, **options)
        if function in PRODUCTS:
            exact *= 1 + SUMMING_ERROR * torch.randn_like(exact)
        return exact.to(dtype)


def choice_on_a_gpu(config):
    with patch.object(precision, "has_bf16", lambda _: True):
        needs_digits = config.trainer_settings.avoids_bf16(config)
        return precision.choose_dtype(config.train.precision, torch.device("cuda"), needs_digits=needs_digits)


@torch.no_grad()
def clipped(model, name):
    starter, images = load_config("ddpo_aesthetic"), 8 if model else 2
    sections = {
        "model": {"pretrained": model or starter.model.pretrained},
        "sample": {"size": None if model else 256},
        "trainer": {
            "rewards": [{"type": "jpeg_compressibility"}],
            "samples_per_epoch": images,
            "timestep_fraction": 0.5,
        },
        "train": {"batch_size": images, "precision": name},
    }
    (config,) = full_size.validated(as_json(starter), **sections).resolved_stages()
    with nullcontext() if model else full_size.random_models():
        parallel = Replicated(torch.device("cpu"), Processes())
        trainer = prepare_trainer(config, lambda _: {}, parallel, is_new_run=True).trainer
    with GpuArithmetic():
        (update,) = islice(trainer.updates(0), 1)
        deviations = torch.cat([trainer.loss(batch)["ratio_deviation"] for batch in update.batches])
    return int((deviations > starter.trainer.clip_range).sum()), len(deviations)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    print(f"on a GPU with bf16, ddpo_aesthetic computes in {choice_on_a_gpu(load_config('ddpo_aesthetic'))}")
    for name in ("fp16", "bf16"):
        count, terms = clipped(sys.argv[1] if sys.argv[1:] else None, name)
        print(f"{name}: {count} of {terms} terms are clipped, or {count / terms:.0%}", flush=True)
