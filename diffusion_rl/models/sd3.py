"""Stable Diffusion 3 and 3.5: a rectified-flow transformer on two CLIP encoders and, optionally, T5."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import SD3Transformer2DModel
from torch import Tensor
from transformers import AutoTokenizer, CLIPTextModelWithProjection, T5EncoderModel

from diffusion_rl.config.stage import Sections
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.inputs import Condition
from diffusion_rl.models.latent import LatentModel
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import TextEncoder

_T5 = "text_encoder_3"
_T5_TOKENS = 256


class StableDiffusion3(LatentModel):
    takes_new_tokens = False  # the stock pipeline could not load them
    t5_tokenizer: Any = None

    @classmethod
    def load(cls, source: Source, config: Sections) -> DiffusionModel:
        text = {f"text_encoder{s}": TextEncoder.load(source, s, CLIPTextModelWithProjection) for s in ("", "_2")}
        model = cls(source, config, source.network(SD3Transformer2DModel, "transformer"), text, "transformer")
        if config.model.t5 and source.json("model_index.json").get(_T5, [None])[0]:
            model.networks[_T5] = source.network(T5EncoderModel, _T5, dtype="auto")
            model.t5_tokenizer = source.tokenizer(AutoTokenizer, "tokenizer_3")
        return model

    def size_multiple(self) -> int:
        return self.downscale * self.denoiser.config.patch_size

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        super().place(device, dtype)
        if _T5 in self.networks:
            self.networks[_T5].to(self.storage_dtype(_T5))

    def storage_dtype(self, network: str) -> torch.dtype:
        overflows = network == _T5 and self.dtype == torch.float16
        return torch.float32 if overflows else super().storage_dtype(network)

    def encode_prompts(self, prompts: list[str]) -> Condition:
        outputs = [encoder(prompts, output_hidden_states=True) for encoder in self.text.values()]
        clip = torch.cat([output.hidden_states[-2] for output in outputs], dim=-1)
        width = self.denoiser.config.joint_attention_dim
        t5 = clip.new_zeros(len(prompts), _T5_TOKENS, width)
        if self.t5_tokenizer is not None:
            ids = self.t5_tokenizer(prompts, padding="max_length", max_length=_T5_TOKENS, truncation=True).input_ids
            with torch.autocast(self.device.type, enabled=False):
                t5 = self.networks[_T5](torch.tensor(ids).to(self.device)).last_hidden_state
        return {
            "text": torch.cat([F.pad(clip, (0, width - clip.shape[-1])), t5], dim=1).to(self.dtype),
            "pooled": torch.cat([output.text_embeds for output in outputs], dim=-1),
        }

    def denoise(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.denoiser(x, condition["text"], condition["pooled"], timestep=t).sample

    def components(self) -> dict[str, Any]:
        return super().components() | ({"tokenizer_3": self.t5_tokenizer} if self.t5_tokenizer is not None else {})

    def pipeline_name(self) -> str:
        return "StableDiffusion3Pipeline"

    def pipeline_settings(self) -> dict[str, Any]:
        return {} if self.t5_tokenizer is not None else {_T5: [None, None], "tokenizer_3": [None, None]}
