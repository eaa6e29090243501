"""TRL's DDPOTrainer, in its own environment. It asks its parent for rewards, and waits after each epoch."""

import json
import random
import sys
import time

import numpy as np
import torch
from diffusers.utils import convert_state_dict_to_diffusers
from peft import get_peft_model_state_dict
from trl import DDPOConfig, DDPOTrainer, DefaultDDPOStableDiffusionPipeline

replies, sys.stdout = sys.stdout, sys.stderr


def ask(**message):
    print(json.dumps(message), file=replies, flush=True)
    return json.loads(input())


def reward(images, prompts, _metadata):
    np.save("images.npy", images.float().numpy())
    return torch.tensor(ask(prompts=list(prompts))), {}


job = json.loads(input())
stable = DefaultDDPOStableDiffusionPipeline(job["model"])
config = DDPOConfig(
    seed=job["seed"],
    mixed_precision="no",
    sample_num_steps=job["steps"],
    sample_batch_size=32,
    sample_num_batches_per_epoch=2,
    train_batch_size=32,
    train_gradient_accumulation_steps=1,
    train_learning_rate=job["lr"],
    per_prompt_stat_tracking=True,
    save_freq=10**9,
)
trainer = DDPOTrainer(config, reward, lambda: (random.choice(job["prompts"]), {}), stable)
ask(embedding=stable.sd_pipeline.encode_prompt(job["prompts"][0], "cpu", 1, False)[0].flatten().tolist())
step = 0
for epoch in range(10**9):
    started = time.perf_counter()
    step = trainer.step(epoch, step)
    seconds = time.perf_counter() - started
    lora = convert_state_dict_to_diffusers(get_peft_model_state_dict(stable.unet))
    stable.sd_pipeline.save_lora_weights("lora", unet_lora_layers=lora)
    ask(seconds=seconds)
