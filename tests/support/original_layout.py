"""A diffusers folder of Stable Diffusion 1.x or XL, saved again as one file in the original code's layout."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
UNET_ENDS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
OPEN_CLIP = {
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    "text_model.embeddings.": "",
    "text_model.final_layer_norm": "ln_final",
    "text_model.encoder.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
    "self_attn": "attn",
}


def replaced(name, changes):
    for old, new in changes.items():
        name = name.replace(old, new)
    return name


def unet_name(name):
    """For the tiny UNets, which have one layer in each block, and attention in the first up block."""
    found = re.fullmatch(r"(down|up)_blocks\.(\d)\.(\w+)\.(\d)\.(.*)", name)
    if not found:
        return replaced(name, UNET_ENDS)
    side, block, kind, layer, rest = found.groups()
    first = 2 * int(block) + int(layer)
    if kind == "downsamplers":
        return f"input_blocks.{first + 2}.0.{rest.replace('conv', 'op')}"
    if kind == "upsamplers":
        return f"output_blocks.{first + 1}.2.{rest}"
    place = f"input_blocks.{first + 1}" if side == "down" else f"output_blocks.{first}"
    return f"{place}.0.{replaced(rest, RESNET)}" if kind == "resnets" else f"{place}.1.{rest}"


def vae_weights(weights):
    for name, weight in weights.items():
        name = re.sub(r"up_blocks\.(\d)", lambda found: f"up.{1 - int(found[1])}", name)
        name = re.sub(r"mid_block\.resnets\.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}", name)
        attention = {"group_norm": "norm", "to_out.0": "proj_out", "to_": "", "mid_block.attentions.0": "mid.attn_1"}
        blocks = {"down_blocks": "down", "resnets": "block", "samplers.0": "sample", "conv_shortcut": "nin_shortcut"}
        name = replaced(name, attention | blocks | {"conv_norm_out": "norm_out"})
        yield name, weight[..., None, None] if weight.ndim == 2 else weight


def open_clip_weights(weights):
    for name, weight in weights.items():
        if "q_proj" in name:
            fused = torch.cat([weights[name.replace("q_proj", f"{x}_proj")] for x in "qkv"])
            yield replaced(name, OPEN_CLIP).replace("q_proj.", "in_proj_"), fused
        elif name == "text_projection.weight":
            yield "text_projection", weight.T.contiguous()
        elif not re.search("[kv]_proj", name):
            yield replaced(name, OPEN_CLIP), weight


def save_single_file(folder, path, markers=(), metadata=None):
    def part(name):
        return load_file(next(Path(folder, name).glob("*.safetensors")))

    is_xl = Path(folder, "text_encoder_2").exists()
    clip = "conditioner.embedders.0" if is_xl else "cond_stage_model"
    tensors = {f"model.diffusion_model.{unet_name(name)}": x for name, x in part("unet").items()}
    tensors |= {f"first_stage_model.{name}": x for name, x in vae_weights(part("vae"))}
    for name, x in part("text_encoder").items():
        tensors[f"{clip}.transformer.text_model.{name.removeprefix('text_model.')}"] = x
    if is_xl:
        tensors |= {f"conditioner.embedders.1.model.{name}": x for name, x in open_clip_weights(part("text_encoder_2"))}
    save_file(tensors | {marker: torch.tensor([]) for marker in markers}, path, metadata)
    return str(path)
