"""Tiny checkpoints of every family, saved by the stock libraries, and short configs for them."""

import json
import re
import string
from itertools import pairwise
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from diffusion_rl.config.stage import merge

SIZE = 16
SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}


def tokenizer():
    """Spells every word letter by letter, except "cat"."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    words = [*letters, *(f"{x}</w>" for x in letters), "ca", "cat</w>", "<|startoftext|>", "<|endoftext|>"]
    vocab = {word: index for index, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[("c", "a"), ("ca", "t</w>")], model_max_length=32)


def clip(kind=transformers.CLIPTextModel, width=8):
    words = tokenizer()
    shape = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    return kind(
        transformers.CLIPTextConfig(vocab_size=len(words), projection_dim=8, max_position_embeddings=32, **shape, **ids)
    )


def vae(**options):
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(scaling_factor=0.7, **kinds, **BLOCKS, **options)


def text_unet(**options):
    kinds = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DConditionModel(
        SIZE // 2, attention_head_dim=2, mid_block_type=None, **kinds, **BLOCKS, **options
    )


def pixel(folder):
    kinds = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(SIZE, **kinds, **BLOCKS)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)


def sd(folder):
    # Like Stable Diffusion 1.x's own, this scheduler has no clip_sample key.
    parts = vae(), clip(), tokenizer(), text_unet(cross_attention_dim=8), diffusers.PNDMScheduler(**SD_BETAS)
    diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False).save_pretrained(folder)


def sdxl(folder):
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    unet = text_unet(cross_attention_dim=16, projection_class_embeddings_input_dim=32, **added)
    text = clip(), clip(transformers.CLIPTextModelWithProjection), tokenizer(), tokenizer()
    scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **SD_BETAS)
    diffusers.StableDiffusionXLPipeline(vae(), *text, unet, scheduler, add_watermarker=False).save_pretrained(folder)


def sdxl_of_two_widths(folder):
    """As in the real one, by which diffusers tells its text encoders apart in a single file."""
    sdxl(folder)
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    text_unet(cross_attention_dim=12, projection_class_embeddings_input_dim=32, **added).save_pretrained(
        folder / "unet"
    )
    clip(width=4).save_pretrained(folder / "text_encoder")


def t5():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    shape = transformers.T5Config(vocab_size=len(pieces), d_model=24, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    words = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    return transformers.T5EncoderModel(shape), words


def sd3(folder):
    diffusers.StableDiffusion3Pipeline(
        diffusers.SD3Transformer2DModel(SIZE // 2, 2, 4, 2, 4, 2, 24, 8, 16, 4, 16),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae(shift_factor=0.1),
        *(part for _ in range(2) for part in (clip(transformers.CLIPTextModelWithProjection), tokenizer())),
        *t5(),
    ).save_pretrained(folder)


def flux(folder, guidance_embeds=True):
    shape = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    inputs = {"in_channels": 16, "joint_attention_dim": 24, "pooled_projection_dim": 8, "axes_dims_rope": (2, 2, 4)}
    transformer = diffusers.FluxTransformer2DModel(guidance_embeds=guidance_embeds, **shape, **inputs)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=guidance_embeds, max_image_seq_len=300)
    parts = vae(shift_factor=0.1, use_quant_conv=False), clip(), tokenizer(), *t5()
    diffusers.FluxPipeline(scheduler, *parts, transformer).save_pretrained(folder)


def schnell(folder):
    flux(folder, guidance_embeds=False)


def as_pipeline(folder, name, **components):
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"_class_name": name, **components}))


def kontext(folder):
    flux(folder)
    as_pipeline(folder, "FluxKontextPipeline")
    attentive(folder)


def attentive(folder):
    """With its starting weights, a transformer's tokens hardly affect one another, and a source would go unseen."""
    weights = load_file(path := folder / "transformer/diffusion_pytorch_model.safetensors")
    gains = {name: 10 if re.search(r"to_v|to_qkv|mod.*weight|norm1?\.linear", name) else 1 for name in weights}
    save_file({name: gains[name] * weight for name, weight in weights.items()}, path, {"format": "pt"})


def qwen_tokenizer():
    """A token for each byte, and a chat template that shows whether thinking is on."""
    vocab = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
    words = transformers.Qwen2Tokenizer(vocab=vocab, merges=[], extra_special_tokens=["<|im_start|>", "<|im_end|>"])
    words.chat_template = "<|im_start|>{{ messages[0].content }}<|im_end|>{{ '' if enable_thinking else '</think>' }}"
    return words


VISION_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
VISION_IDS = {"vision_start_token_id": 259, "image_token_id": 260, "vision_end_token_id": 261}
LANGUAGE = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}


def qwen3(kind, layers):
    shape = {"vocab_size": 264, "head_dim": 8, "initializer_range": 0.3, "num_hidden_layers": layers}
    return kind(transformers.Qwen3Config(**LANGUAGE, **shape)), qwen_tokenizer()


def klein(folder, is_distilled=False):
    shape = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    inputs = {"in_channels": 16, "joint_attention_dim": 24, "axes_dims_rope": (2, 2, 2, 2), "guidance_embeds": False}
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    autoencoder = diffusers.AutoencoderKLFlux2(latent_channels=4, **kinds, **BLOCKS)
    autoencoder.bn.running_mean.normal_(0, 0.3)
    autoencoder.bn.running_var.uniform_(0.5, 2)
    diffusers.Flux2KleinPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        autoencoder,
        *qwen3(transformers.Qwen3ForCausalLM, 28),
        diffusers.Flux2Transformer2DModel(**shape, **inputs),
        is_distilled,
    ).save_pretrained(folder)


def klein_edit(folder):
    klein(folder)
    attentive(folder)


def distilled_klein(folder):
    klein(folder, is_distilled=True)


def z_image(folder, shift=6.0):
    shape = {"dim": 24, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [4, 4, 4]}
    diffusers.ZImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(shift=shift),
        vae(shift_factor=0.1),
        *qwen3(transformers.Qwen3Model, 2),
        diffusers.ZImageTransformer2DModel(in_channels=4, cap_feat_dim=8, **shape),
    ).save_pretrained(folder)


def z_image_turbo(folder):
    z_image(folder, shift=3.0)


def with_scheduler(folder, kind, **options):
    sd(folder)
    kind(**SD_BETAS, **options).save_pretrained(folder / "scheduler")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"scheduler": ["diffusers", kind.__name__]}))


def lcm(folder):
    with_scheduler(folder, diffusers.LCMScheduler)


def guided_lcm(folder):
    lcm(folder)
    text_unet(cross_attention_dim=8, time_cond_proj_dim=8).save_pretrained(folder / "unet")


def tcd(folder):
    with_scheduler(folder, diffusers.TCDScheduler)


def turbo(folder):
    with_scheduler(folder, diffusers.EulerAncestralDiscreteScheduler, timestep_spacing="trailing")


def qwen_image(folder, zero_cond_t=False):
    shape = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
    shape["zero_cond_t"] = zero_cond_t
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 264, "num_hidden_layers": 1, "initializer_range": 0.3, "rope_parameters": rope, **LANGUAGE}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8}
    statistics = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [0.5, 1.0, 1.5, 2.0]}
    shift = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 300, "shift_terminal": 0.02}
    diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(**shift),
        diffusers.AutoencoderKLQwenImage(8, 4, [1, 1], 1, temperal_downsample=[False], **statistics),
        transformers.Qwen2_5_VLForConditionalGeneration(
            transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **VISION_IDS)
        ),
        qwen_tokenizer(),
        diffusers.QwenImageTransformer2DModel(in_channels=16, out_channels=4, joint_attention_dim=8, **shape),
    ).save_pretrained(folder)


def qwen_edit(folder, name="QwenImageEditPipeline", **options):
    qwen_image(folder, **options)
    words = qwen_tokenizer()
    words.add_tokens(VISION_TOKENS, special_tokens=True)
    assert words.convert_tokens_to_ids(VISION_TOKENS) == list(VISION_IDS.values())
    pictures = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 28**2, "longest_edge": 84**2})
    processor = transformers.Qwen2VLProcessor(pictures, words, transformers.Qwen2VLVideoProcessor())
    processor.save_pretrained(folder / "processor")
    as_pipeline(folder, name, processor=["transformers", "Qwen2VLProcessor"])
    attentive(folder)


def qwen_edit_plus(folder):
    qwen_edit(folder, "QwenImageEditPlusPipeline", zero_cond_t=True)


LARGE_FLOWS = ["flux", "klein", "z_image", "qwen_image"]
EDITORS = ["kontext", "klein_edit", "qwen_edit"]


def classifier(folder):
    names = {"id2label": dict(enumerate(["tabby, cat", "dog", "crane", "crane, bird"]))}
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=SIZE, patch_size=4, initializer_range=0.5, **shape, **names)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": SIZE, "width": SIZE}).save_pretrained(folder)


def open_clip(folder):
    import open_clip

    shape = {
        "embed_dim": 768,
        "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 16, "head_width": 8, "layers": 1},
        "text_cfg": {"width": 8, "heads": 2, "layers": 1},
    }
    save_file(open_clip.CLIP(**shape).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": shape}))


def transformers_clip(folder):
    vision = {"image_size": 32, "patch_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=clip().config.to_dict(), vision_config=vision, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    transformers.CLIPProcessor(images, tokenizer()).save_pretrained(folder)


def vlm(folder):
    """A LLaVA that knows a few words, with two spellings of yes and of no."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "yes", "Yes", "no", "NO", "not", "a", "cat", "dog", "red"]
    vocab = {word: index for index, word in enumerate([*words, "<image>"])}
    words = transformers.BertTokenizer(vocab, do_lower_case=False, extra_special_tokens={"image_token": "<image>"})
    words.model_input_names = ["input_ids", "attention_mask"]
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=SIZE, patch_size=8, **shape),
        text_config=transformers.LlamaConfig(vocab_size=len(vocab), initializer_range=0.5, pad_token_id=0, **shape),
        image_token_index=vocab["<image>"],
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": SIZE}, crop_size=SIZE),
        words,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="<image> {{ messages[0].content[1].text }}",
    ).save_pretrained(folder)


def bert(folder):
    vocab = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "image", "contains", "a", "cat", "dog", "red"]
    shape = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocab), **shape)).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(vocab)}).save_pretrained(folder)


def aesthetic_head():
    widths = [768, 1024, 128, 64, 16, 1]
    layers = [torch.nn.Linear(*pair) for pair in pairwise(widths)]
    spaced = [part for layer in layers[:3] for part in (layer, torch.nn.Identity())]
    return torch.nn.ModuleDict({"layers": torch.nn.Sequential(*spaced, *layers[3:])})


SMALL = {"widths": [8, 16], "heads": 2}
TRAINERS = {
    "ddpo": {"rewards": [{"type": "tests.plugins:brightness"}], "samples_per_epoch": 8},
    "reward_backprop": {"rewards": [{"type": "tests.plugins:smooth_redness"}]},
    "nft": {"rewards": [{"type": "tests.plugins:brightness"}], "samples_per_epoch": 8, "group_size": 4},
    "branch": {"rewards": [{"type": "tests.plugins:brightness"}], "samples_per_epoch": 8},
    "critic": {
        "rewards": [{"type": "tests.plugins:brightness"}],
        "first_scores": 8,
        "rounds": 1,
        "strength": 3,
        "samples_per_epoch": 8,
        "updates_per_epoch": 2,
    },
    "dpo": {"beta": 20},
    "sft": {},
    "textual_inversion": {"tokens": [{"placeholder": "<x>", "initializer": "dog"}], "templates": ["a {}"]},
}


def config(built, pictures, kind, family="sd", **sections):
    """`family` is a checkpoint above, or a new model: "new", "new_text", "new_flow" or "cascade"."""
    raw = {
        "output_dir": "run",
        "sample": {"steps": 3, "previews": 0},
        "data": {"type": "folder", "path": pictures},
        "trainer": {"type": kind, **TRAINERS[kind]},
        "train": {"max_steps": 3, "batch_size": 4, "lr": 0.01, "precision": "fp32"},
    }
    if family == "cascade":
        shape = {"unets": [SMALL, SMALL], "image_sizes": [8, SIZE], "embedding_dim": 8}
        raw["unet"] = {"architecture": {"type": "cascade", "image_encoder": built("classifier"), **shape}}
    elif family.startswith("new"):
        text = {"text_encoder": {"width": 8, "layers": 1, "max_tokens": 8}} if family == "new_text" else {}
        raw["unet"] = {"architecture": {"image_size": SIZE, **SMALL, **text}}
        raw["scheduler"] = {"prediction_type": "flow"} if family == "new_flow" else {}
    else:
        raw["model"] = {"pretrained": built(family)}
        raw["unet"] = {} if kind == "textual_inversion" else {"lora": {"rank": 2, "alpha": 6}}
    if family in (*LARGE_FLOWS, *EDITORS, "qwen_edit_plus", "schnell", "distilled_klein", "z_image_turbo"):
        raw["sample"]["size"] = SIZE
    if kind == "dpo":
        raw["data"] = {"type": "pairs", "path": str(Path(pictures).with_name("pairs"))}
    raw["watch"] = False
    if "rewards" in TRAINERS[kind]:
        raw["watch"] = {"seeds": 4}
        raw["data"] = None if family == "pixel" else {"type": "prompts", "prompts": ["a cat", "a dog"]}
    return merge(raw, sections)
