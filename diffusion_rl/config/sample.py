"""The `sample` section, and the changes to it that rollouts and evaluation may have."""

from diffusion_rl.config.base import Count, NonNegative, Prompt, Prompts, Section, Share, Sides, key

DEFAULT_GUIDANCE_SCALE = 5.0


class SamplerChanges(Section):
    """Sampler settings that replace those of the `sample` section."""

    steps: Count | None = key(None, "Denoising steps. Default: `sample.steps`.")
    guidance_scale: NonNegative | None = key(None, "Classifier-free guidance. Default: `sample.guidance_scale`.")


class EvaluationSampler(SamplerChanges):
    """Sampler settings for evaluation, previews and `diffusion-rl sample`."""

    eta: Share | None = key(None, "Noise added at each step. Default: 0, as in stock DDIM and Euler samplers.")


class SampleConfig(Section):
    """How images are drawn. `trainer.sample` and `evaluate.sample` may change it for their own images."""

    steps: Count = key(50, "Denoising steps.")
    guidance_scale: NonNegative | None = key(
        None, "Guidance; 1 is none. Default: 5, or the stock pipeline's for FLUX, Z-Image and Qwen-Image; for `nft`, 1."
    )
    negative_prompt: Prompt = key("", "The prompt that guidance steers away from.")
    eta: Share = key(
        1.0,
        "Noise added at each step of rollouts and class images: 0 is deterministic, 1 is DDPM. Default for "
        "`branch`, `reward_backprop` and `nft`: 0. Set for a trainer with no rollouts, it applies to previews and "
        "evaluation.",
    )
    size: Sides | None = key(None, "The images' side, or [height, width], in training too. Default: the checkpoint's.")
    batch_size: Count = key(
        8, "Images in one network call of one process. Changes memory and speed only.", resumable=True
    )
    previews: int = key(8, "Images in a preview grid; 0 switches previews off.", ge=0, le=1024, resumable=True)
    preview_prompts: Prompts | None = key(None, "Prompts for previews. Default: taken from the data.", resumable=True)

    def passes_for(self, steps: float) -> float:
        """Roughly what an image of so many steps costs, in forward passes. Decoding and scoring it count as two."""
        return steps * (1 if self.guidance_scale == 1 else 2) + 2

    def with_changes(self, changes: SamplerChanges | None) -> "SampleConfig":
        if changes is None:
            return self
        return self.model_copy(update=changes.model_dump(exclude_none=True))
