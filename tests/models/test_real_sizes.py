"""What tiny models hide: the real numbers of blocks, sharded and tied weights, and other tools' files."""

import shutil
from pathlib import Path

import diffusers
import huggingface_hub.constants
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file

from benchmarks import full_size
from diffusion_rl import InputError, load_config
from diffusion_rl.config.train import TrainConfig
from diffusion_rl.models import placement
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.source import SingleFile, guess_configs
from diffusion_rl.models.weights.delta import lora_factors
from diffusion_rl.models.weights.files import read_lora, write_kohya
from diffusion_rl.models.weights.trainable import network_parameters
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.strategy import Replicated
from diffusion_rl.training.optimizer import Optimizer
from tests.support.helpers import build, first_batch, parse, train, weights

LORA = "pytorch_lora_weights.safetensors"


@pytest.fixture
def real_size(monkeypatch):
    """A starter's model, with no memory behind its weights."""

    def on_meta(kind, shape, dtype):
        settings = {name: value for name, value in shape.items() if name != "_class_name"}
        with init_empty_weights():
            network = kind(kind.config_class(**settings)) if hasattr(kind, "config_class") else kind(**settings)
        return network.requires_grad_(False)

    def load(starter, *overrides):
        config = load_config(starter, overrides)
        with full_size.random_models():
            return load_model(config), config

    monkeypatch.setattr(full_size, "random_network", on_meta)
    monkeypatch.setattr(placement, "find_spec", lambda name: True)  # no layer is quantised for real
    return load


@pytest.mark.long
@pytest.mark.parametrize(
    ("starter", "targets", "layers"),
    [
        ("ddpo_aesthetic", None, 16 * 2 * 4),
        ("rl_aesthetic", "all", 282),
        ("sft_sdxl", None, 70 * 2 * 4),
        ("ddpo_sd3", None, (24 + 13) * 4),
        ("rl_flux", None, 19 * 12 + 38 * 5),
        ("rl_klein", None, 5 * 12 + 20 * 2),
        ("rl_klein", "all", 109 - 5),
        ("rl_z_image", None, 34 * 7),
        ("rl_qwen_image", None, 60 * 12),
    ],
)
def test_a_lora_reaches_its_layers_and_each_has_its_own_name_in_the_export(real_size, starter, targets, layers):
    model, config = real_size(starter, *([f"unet.lora.targets={targets}"] if targets else []))
    delta = {name: torch.zeros(weight.shape) for name, weight in network_parameters(model, config.unet).items()}
    adapted = lora_factors(delta := delta | {"lora_alpha": torch.tensor(4.0)})[model.denoiser.name]
    assert len(adapted) == layers
    assert ("proj_out" in adapted) == (starter == "rl_klein" and targets == "all")
    if model.family.kohya_prefixes:
        write_kohya(delta, model.family.kohya_prefixes, {}, Path("kohya/lora.safetensors"))
        assert len(load_file("kohya/lora.safetensors")) == 3 * layers
        assert lora_factors(read_lora(Path("kohya"), real_size(starter)[0]))["unet"].keys() == adapted.keys()
    else:
        assert model.family.exports_scaled_lora


@pytest.mark.long
def test_qwen_images_modulation_stays_out_of_four_bits(real_size, monkeypatch):
    model, config = real_size("rl_qwen_image")
    monkeypatch.setattr(placement, "_four_bit_layer", lambda *_: torch.nn.Identity())
    monkeypatch.setattr(Replicated, "place", lambda *_: None)
    placement._place_denoiser(model.denoiser, config, Replicated(torch.device("cpu"), Processes()), torch.bfloat16)
    blocks = model.denoiser.network.transformer_blocks
    assert [type(block.img_mod[1]).__name__ for block in blocks] == ["Linear"] + ["EightBitLinear"] * 59
    assert {type(block.txt_mod[1]).__name__ for block in blocks} == {"Identity"}


def test_a_cached_model_with_sharded_weights_loads_offline(make, built, monkeypatch):
    cached = Path("hub/models--owner--model").resolve()
    snapshot = Path(shutil.copytree(built("flux"), cached / "snapshots" / ("0" * 40)))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    transformer = diffusers.FluxTransformer2DModel.from_pretrained(snapshot / "transformer")
    shutil.rmtree(snapshot / "transformer")
    transformer.save_pretrained(snapshot / "transformer", max_shard_size="20KB")
    assert len(list(snapshot.glob("transformer/*.safetensors"))) > 1
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
    model = load_model(parse(make("sft", "flux", model={"pretrained": "owner/model"})))
    torch.testing.assert_close(model.denoiser.network.state_dict(), transformer.state_dict())


def test_a_t5_in_a_single_file_may_have_one_of_its_tied_weights_and_keeps_its_dtype(built):
    weights = load_file(f"{built('flux')}/text_encoder_2/model.safetensors")
    tied = {"shared.weight": weights.pop("shared.weight", None)}
    weights.pop("encoder.embed_tokens.weight", None)
    save_file(
        {f"text_encoders.t5xxl.transformer.{k}": x.bfloat16() for k, x in (weights | tied).items()}, "a.safetensors"
    )
    t5 = SingleFile(built("flux"), file="a.safetensors").load(
        transformers.T5EncoderModel, "text_encoder_2", dtype="auto"
    )
    assert torch.equal(t5.encoder.embed_tokens.weight, tied["shared.weight"].bfloat16())


def test_qwen_image_is_read_with_comfyuis_prefix_and_never_guessed(make, built):
    weights = load_file(f"{built('qwen_image')}/transformer/diffusion_pytorch_model.safetensors")
    save_file({f"model.diffusion_model.{name}": weight for name, weight in weights.items()}, "a.safetensors")
    with pytest.raises(InputError, match=r"Set model\.config"):
        guess_configs("a.safetensors")
    section = {"pretrained": "a.safetensors", "config": built("qwen_image")}
    torch.testing.assert_close(
        load_model(parse(make("sft", "qwen_image", model=section))).denoiser.network.state_dict(), weights
    )
    with pytest.raises(InputError, match="cannot read a AutoencoderKLQwenImage from a single file"):
        load_model(parse(make("sft", "qwen_image", model={"vae": "a.safetensors"})))


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("layers.0.adaLN_modulation.0.weight", [2, 2], "Z-Image Turbo"),
        ("model.diffusion_model.input_blocks.2.1.transformer_blocks.0.attn2.to_k.weight", [2, 1024], "noise or v"),
        ("model.diffusion_model.label_emb.0.0.weight", [2, 2], "cannot be told"),
    ],
)
def test_a_single_file_that_could_be_several_models_needs_its_config(key, shape, message):
    save_file({key: torch.zeros(shape)}, "a.safetensors")
    with pytest.raises(InputError, match=message):
        guess_configs("a.safetensors")


@pytest.mark.parametrize(
    ("family", "key", "layout"),
    [
        ("sd3", "lora_unet_joint_blocks_0_x_block_attn_qkv.lora_down.weight", "kohya's"),
        ("flux", "diffusion_model.double_blocks.0.img_attn.qkv.lora_A.weight", "ai-toolkit's"),
        ("flux", "lora_te2_encoder_block_0_layer_0_SelfAttention_q.lora_down.weight", "on T5"),
        ("klein", "diffusion_model.double_blocks.0.img_attn.qkv.alpha", "OneTrainer's"),
        ("z_image", "diffusion_model.layers.0.attention.qkv.lora_A.weight", "ComfyUI's"),
    ],
)
def test_a_layout_that_is_not_read_is_refused_by_its_name(make, family, key, layout):
    save_file({key: torch.zeros(2, 2)}, "a.safetensors")
    with pytest.raises(InputError, match=f"{layout}.*not supported"):
        read_lora(Path("a.safetensors"), load_model(parse(make("sft", family))))


def test_onetrainers_underscores_are_read_with_their_alpha(make):
    stem = "lora_transformer_transformer_blocks_0_attn_to_out_0"
    down, up = torch.randn(2, 8), torch.randn(8, 2)
    save_file(
        {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up, f"{stem}.alpha": torch.tensor(1.0)},
        "a.safetensors",
    )
    layers = lora_factors(read_lora(Path("a.safetensors"), load_model(parse(make("sft", "sd3")))))["transformer"]
    torch.testing.assert_close(tuple(layers["transformer_blocks.0.attn.to_out.0"]), (down, up, 1.0))


@pytest.mark.parametrize(("family", "file"), [("sd", "kohya/lora.safetensors"), ("sd3", LORA)])
def test_the_file_for_comfyui_has_the_trained_strength_with_no_metadata(make, family, file):
    run = train(make("sft", family, train={"max_steps": 1}))
    (copy,) = run.glob("export/comfyui/run-*.safetensors")
    assert f"For ComfyUI, copy `comfyui/{copy.name}`" in (run / "export/README.md").read_text()
    assert copy.read_bytes() == (run / "export" / file).read_bytes()
    tensors = load_file(run / "export" / file)
    ups = [name for name in tensors if name.endswith(("lora_up.weight", "lora_B.weight"))]
    strengths = [
        float(tensors.get(name.replace("lora_up.weight", "alpha"), 2)) / 2 if "lora_up" in name else 1 for name in ups
    ]
    trained = sum(weight.abs().sum() for name, weight in weights(run).items() if "lora_B" in name)
    exported = sum(own * tensors[name].abs().sum() for own, name in zip(strengths, ups, strict=True))
    assert float(exported) == pytest.approx(3 * float(trained), 1e-4)
    assert ("enable_model_cpu_offload" in (run / "export/README.md").read_text()) == (family == "sd3")


def test_a_flow_trains_at_the_shift_that_is_asked_for(make):
    trainer = build(make("sft", "z_image", trainer={"timestep_shift": 2})).trainer
    is_clean = trainer.model.schedule.training_timesteps() < 500
    assert float(trainer.timesteps.probabilities[is_clean].sum()) == pytest.approx(0.244, abs=0.005)  # Phi(-log 2)


def test_dpo_drops_a_pairs_prompt_for_both_pictures_and_avoids_bf16(make):
    raw = make("dpo", trainer={"caption_dropout": 0.5}, train={"batch_size": 10, "micro_batch_size": 10})
    prompts = first_batch(build(raw).trainer).inputs.prompts
    assert prompts[:10] == prompts[10:]
    assert 0 < prompts[:10].count("") < 10
    assert parse(raw).trainer.avoids_bf16(parse(raw), has_fp16=True)


def test_the_fp16_loss_scale_rises_until_a_gradient_overflows():
    weight = torch.nn.Parameter(torch.zeros(2, 2))
    optimizer = Optimizer({"weight": weight}, TrainConfig(), Replicated(torch.device("cpu"), Processes()), fp16=True)
    skipped = 0
    for _ in range(100):
        optimizer.backward(1e-5 * weight.half().float().sum())
        skipped += not optimizer.step(1e-3, loss_is_finite=True).was_applied
    assert optimizer.loss_scale.scale >= 2**16 * 4096
    assert skipped <= 1
