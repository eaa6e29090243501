"""The `sample` section."""

from diffusion_rl.config.base import Count, NonNegative, Prompt, Prompts, Section, Share, key


class SampleConfig(Section):
    """How images are drawn: in rollouts, previews, evaluation and `diffusion-rl sample`."""

    steps: Count = key(50, "Denoising steps.")
    guidance_scale: NonNegative | None = key(None, "Classifier-free guidance; 1 is none. Default: 5 where it applies.")
    negative_prompt: Prompt = key("", "The prompt that guidance steers away from.")
    eta: Share = key(1.0, "Noise added at each step: 0 is deterministic, 1 is DDPM.")
    size: Count | None = key(None, "Side of the images, in training too. Default: the checkpoint's.")
    batch_size: Count = key(8, "Images in one network call of one process. Changes memory and speed only.")
    previews: int = key(8, "Images in a preview grid; 0 switches previews off.", ge=0, le=1024)
    preview_prompts: Prompts | None = key(None, "Prompts for previews. Default: taken from the data.")
