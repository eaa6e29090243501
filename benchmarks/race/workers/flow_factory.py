"""Flow-Factory's GRPO and NFT trainers."""

import time
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import torch
import yaml
from diffusers import StableDiffusion3Pipeline
from flow_factory.hparams import Arguments
from flow_factory.models.stable_diffusion.sd3_5 import SD3_5Adapter
from flow_factory.rewards.abc import PointwiseRewardModel, RewardModelOutput
from flow_factory.trainers.loader import load_trainer
from safetensors.torch import load_file, save_file

from benchmarks.race.rewards import PROMPTS
from benchmarks.race.workers.serving import LORA_FILE, score, serve

RANK = 4


class Reward(PointwiseRewardModel):
    use_tensor_inputs = True
    task = None

    def __call__(self, prompt, image):
        return RewardModelOutput(rewards=score(Reward.task, torch.stack(list(image)), prompt))


def _one_empty_t5_token(pipeline, prompt, **_options):
    """The miniature was trained with this in T5's place. Flow-Factory would ask for 256 tokens, and be far slower."""
    return torch.zeros(len(prompt), 1, pipeline.transformer.config.joint_attention_dim)


def _pipeline_without_t5(adapter):
    """Flow-Factory needs a third tokenizer and text encoder to exist, so the first ones stand in."""
    pipeline = StableDiffusion3Pipeline.from_pretrained(
        adapter.model_args.model_name_or_path, text_encoder_3=None, tokenizer_3=None
    )
    pipeline.register_modules(text_encoder_3=pipeline.text_encoder, tokenizer_3=pipeline.tokenizer)
    return pipeline


def _method(settings):
    """The trainer's and the scheduler's keys, after Flow-Factory's examples for Stable Diffusion 3.5."""
    if "noisy_steps" in settings:
        steps = {"sde_steps": settings["among"], "num_sde_steps": settings["noisy_steps"]}
        return {"trainer_type": "grpo", "ema_decay": 0}, {"dynamics_type": "CPS", "noise_level": 0.8, **steps}
    old_policy = {"ema_decay_schedule": "piecewise_linear", "flat_steps": 0, "ramp_rate": 0.001, "ema_decay": 0.5}
    trainer = {
        "trainer_type": "nft",
        "off_policy": True,
        "ema_update_interval": 1,
        "global_std": False,
        "num_train_timesteps": settings["trained_levels"],
        "time_sampling_strategy": "discrete",
        "timestep_range": settings["range"],
    }
    return trainer | old_policy, {"dynamics_type": "ODE"}


def _config(job):
    settings, folder = job["settings"], job["folder"]
    method, scheduler = _method(settings)
    return {
        "num_processes": 1,
        "mixed_precision": "no",
        "data": {"dataset_dir": folder, "cache_dir": f"{folder}/cache", "dataloader_num_workers": 0},
        "model": {
            "model_name_or_path": job["model"],
            "model_type": "sd3-5",
            "finetune_type": "lora",
            "target_modules": "default",
            "lora_rank": RANK,
            "lora_alpha": RANK,
            "master_weight_dtype": "fp32",
        },
        "log": {"logging_backend": "none", "save_dir": folder, "save_freq": 0, "verbose": False},
        "train": {
            "seed": job["seed"],
            "resolution": 32,
            "latent_storage_dtype": "fp32",
            "num_inference_steps": settings["steps"],
            "guidance_scale": job["guidance_scale"],
            "learning_rate": settings["lr"],
            "group_size": settings["group"],
            "unique_sample_num_per_epoch": len(PROMPTS),
            "per_device_batch_size": settings["group"] * len(PROMPTS) // settings["updates"],
            "gradient_step_per_epoch": settings["updates"],
            "kl_beta": 0,
            "ema_device": "cpu",
            "ref_param_device": "cpu",
            **method,
        },
        "scheduler": scheduler,
        "eval": {"eval_freq": 0},
        "rewards": [{"name": "reward", "reward_model": "__main__.Reward", "device": "cpu", "batch_size": 64}],
    }


class Run:
    def __init__(self, job):
        Reward.task = job["task"]
        self.folder = Path(job["folder"])
        (self.folder / "train.txt").write_text("\n".join(PROMPTS))
        (self.folder / "config.yaml").write_text(yaml.safe_dump(_config(job)))
        self.trainer = load_trainer(Arguments.load_from_yaml(str(self.folder / "config.yaml")))
        self.trainer.autocast = nullcontext  # or it would compute in bf16
        # Otherwise it rebuilds each prompt's embedding token by token, which is a third of a tiny model's epoch.
        dataset = type(self.trainer.dataloader.dataset)
        if not hasattr(dataset.__getitem__, "cache_info"):
            dataset.__getitem__ = cache(dataset.__getitem__)
        self.seconds = 0

    def train(self, epochs):
        self.trainer.training_args.max_epochs = epochs
        started = time.perf_counter()
        self.trainer.start()
        self.seconds += time.perf_counter() - started
        self.trainer.save_checkpoint(str(self.folder / "saved"))
        saved = load_file(next((self.folder / "saved").rglob("adapter_model.safetensors")))
        lora = {name.replace("base_model.model.", "transformer."): values for name, values in saved.items()}
        save_file(lora, self.folder / LORA_FILE)
        return self.seconds, self.folder


if __name__ == "__main__":
    SD3_5Adapter.load_pipeline = _pipeline_without_t5
    StableDiffusion3Pipeline._get_t5_prompt_embeds = _one_empty_t5_token
    serve(Run)
