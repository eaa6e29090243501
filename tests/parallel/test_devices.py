"""The code that GPUs run: on meta tensors and in half precision here, and on CUDA where there is one."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.models.sampler import generate
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.parallel.precision import has_bf16
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.strategy import Replicated
from diffusion_rl.runs.checkpoints import Checkpoints
from diffusion_rl.training import build as building
from diffusion_rl.training import environment, optimizer
from diffusion_rl.training.optimizer import Optimizer
from diffusion_rl.training.state import Ema
from tests.support.helpers import build, column, first_batch, pairs, parse, train, with_sources
from tests.support.tiny import EDITORS, LARGE_FLOWS

pytestmark = pytest.mark.long

aten = torch.ops.aten
EVERYTHING = {"offset_noise": 0.1, "input_perturbation": 0.1, "timestep_sampling": "loss_aware"}
FAST = {"group_size": 4, "window": {}, "kl_weight": 1}
CASES = [
    *(("ddpo", family, FAST) for family in ("pixel", "sdxl", "sd3")),
    ("ddpo", "sd", {}),
    ("reward_backprop", "sd", {"last_steps": 2, "repeats": 1, "hinge": 1}),
    ("reward_backprop", "sd3", {"random_step": {}, "normalize_gradient": True}),
    ("ddpo", "sd3", {"flow_step": "cps", "normalize_ratio": True}),
    ("nft", "sdxl", {}),
    ("branch", "sd", {}),
    ("branch", "klein", {}),
    ("dpo", "sd3", {}),
    *(("sft", family, EVERYTHING) for family in ("sd", "sd3", "cascade")),
    ("textual_inversion", "sdxl", {}),
    ("nft", "flux", {}),
    ("sft", "klein", {}),
    ("ddpo", "z_image", FAST),
    ("reward_backprop", "qwen_image", {}),
    ("dpo", "kontext", {}),
    ("reward_backprop", "klein_edit", {"rewards": [{"type": "tests.plugins:redder"}]}),
]
CASES += [("critic", family, {}) for family in ("pixel", "sd", "sdxl", "sd3", *LARGE_FLOWS, "kontext", "klein_edit")]
CASES += [("sft", "sdxl", {"subject": {"word": "ohwx", "kind": "cat", "as_drawn": True, "anchor_pictures": 3}})]
# These read values back from the device, which only a real one has.
CUDA_CASES = [*CASES, ("sft", "qwen_edit", {}), ("critic", "qwen_edit", {})]
LARGE = ["sd3", *LARGE_FLOWS, *EDITORS]
IDS = [f"{kind}-{family}" for kind, family, _ in CASES]
QUICK = {"ddpo-z_image", "reward_backprop-sd3", "nft-flux", "sft-sd", "critic-sdxl", "critic-klein"}


@pytest.fixture
def make(make):
    def config(kind, family="sd", **sections):
        raw = make(kind, family, **sections)
        return with_sources(raw) if family in EDITORS else raw

    return config


class LikeAGpu(TorchDispatchMode):
    """Refuses to mix meta and CPU tensors, as CUDA does. What is read back from the device is made up."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in tensors):
            first = tensors[0]
            if operation is aten._local_scalar_dense.default:
                return 0.5 if first.is_floating_point() else False if first.dtype == torch.bool else 0
            if operation is aten._to_copy.default and options.get("device") == torch.device("cpu"):
                return torch.rand(first.shape).to(options.get("dtype", first.dtype))
            may_mix = first.is_meta and operation in (aten.index.Tensor, aten.index_put_.default, aten.copy_.default)
            assert may_mix or all(x.is_meta or x.ndim == 0 for x in tensors), f"{operation} mixes devices"
        return operation(*arguments, **options)


def test_the_stand_in_catches_a_tensor_left_on_the_cpu():
    with LikeAGpu(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device="meta") * torch.ones(2)


@pytest.mark.parametrize(
    ("kind", "family", "options"),
    [
        pytest.param(*case, id=name, marks=[] if name in QUICK else [pytest.mark.slow])
        for case, name in zip(CASES, IDS, strict=True)
    ],
)
def test_a_step_leaves_no_tensor_on_the_cpu(make, monkeypatch, kind, family, options):
    config = parse(make(kind, family, trainer=options, train={"ema": True}, sample={"steps": 2})).resolved_stages()[0]
    autocast = torch.autocast  # which knows no meta device
    config = config.model_copy(update={"model": config.model.with_defaults(offload_text_encoder=family not in LARGE)})
    monkeypatch.setattr(torch, "autocast", lambda _=None, **__: autocast("cpu", enabled=False))
    with LikeAGpu():
        parallel = Replicated(torch.device("meta"), Processes())
        built = building.prepare_trainer(config, lambda _: {}, parallel, is_new_run=True)
        trainer, optimizer = built.trainer, Optimizer(built.parameters, config.train, parallel, False)
        ema = Ema(built.parameters, config.train.ema)
        trainer.begin()
        loss = trainer.loss(first_batch(trainer))["loss"]
        optimizer.backward(loss.sum())
        optimizer.step(0.1, True)
        trainer.after_step(0.1)
        ema.update(1)
        with ema.active():
            images = generate(trainer.model, config.sample, next(trainer.held_out(1)), generators_for([0]))
    # Moving to meta replaces the parameters, so whatever was looked up too early is still on the CPU.
    copies = [part for part in vars(trainer).values() if isinstance(part, WeightCopy)]
    held = [*getattr(trainer, "vectors", []), *(x for copy in copies for x in copy.parameters.values())]
    assert all(x.is_meta for x in held)
    assert loss.is_meta
    assert optimizer.updates_applied == 1
    assert images.is_cpu


@pytest.mark.parametrize(
    ("precision", "kind"),
    pairs(["fp16", "bf16"], ["ddpo", "reward_backprop", "nft", "dpo", "sft", "textual_inversion", "branch", "critic"]),
)
def test_what_trains_stays_fp32(make, kind, precision):
    raw = make(kind, train={"precision": precision, "ema": True, "max_steps": 2}, sample={"previews": 1, "steps": 2})
    train(raw, train={"max_steps": 1})
    files = (train(raw, resume=True) / "checkpoints/step-00000002").glob("*.safetensors")
    others = [x for file in files for x in load_file(file).values() if x.is_floating_point() and x.itemsize != 4]
    assert [(x.dtype, len(x)) for x in others] == []
    assert build(raw).trainer.model.denoiser.network.conv_in.weight.element_size() == 2
    assert None not in column("run", "loss")


def test_fp16_finds_its_loss_scale_and_then_trains_like_fp32(make, monkeypatch, caplog):
    monkeypatch.setattr(optimizer, "LossScale", partial(optimizer.LossScale, 2.0**26))
    raw = make("sft", "pixel", train={"max_steps": 10, "lr": 1e-30})
    half, full = train(raw, train={"precision": "fp16"}), train(raw, output_dir="full")
    assert column(half, "grad_norm")[:5] == [None] * 5
    assert "not finite" not in caplog.text
    assert column(half, "grad_norm")[-1] == pytest.approx(column(full, "grad_norm")[-1], rel=0.02)
    assert 1 < Checkpoints(half / "checkpoints").latest().state()["optimizer"]["scaler"]["scale"] < 2**22


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "family", "options"), CUDA_CASES, ids=[f"{case[0]}-{case[1]}" for case in CUDA_CASES])
def test_cuda_agrees_with_the_cpu(make, monkeypatch, caplog, kind, family, options):
    def gradient(run):
        """After one update, it is what SGD's momentum holds."""
        state = Checkpoints(run / "checkpoints").latest().state()["optimizer"]["state"]
        return torch.cat([own["momentum_buffer"].flatten() for own in state.values()])

    optimizer = {"type": "SGD", "options": {"momentum": 0.9}}
    first_update = {"optimizer": optimizer, "weight_decay": 0, "tf32": False, "max_steps": 1}
    raw = make(kind, family, trainer=options, train=first_update)
    on_gpu = gradient(train(raw, sample={"previews": 2}))
    assert "1 x cuda" in caplog.text
    monkeypatch.setattr(environment, "connect", lambda: Replicated(torch.device("cpu"), Processes()))
    on_cpu = gradient(train(raw, output_dir="cpu"))
    assert (on_gpu - on_cpu).norm() < 0.02 * on_cpu.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize(("kind", "family", "options"), CUDA_CASES, ids=[f"{case[0]}-{case[1]}" for case in CUDA_CASES])
def test_cuda_trains_and_resumes_in_half_precision(make, kind, family, options, precision):
    if precision == "fp16" and family in LARGE_FLOWS:
        precision = "bf16" if has_bf16(torch.device("cuda")) else "fp32"
    raw = make(kind, family, trainer=options, train={"precision": precision, "ema": True}, sample={"previews": 2})
    train(raw)
    assert column(train(raw, resume=True, train={"max_steps": 20}), "grad_norm")[-1] > 0
