"""The `trainer` section. A built-in trainer is one settings class, listed here."""

from typing import Annotated

from pydantic import Tag

from diffusion_rl.config.base import PLUGIN, by_type
from diffusion_rl.config.trainers.base import CustomTrainerConfig
from diffusion_rl.config.trainers.branch import BranchConfig
from diffusion_rl.config.trainers.ddpo import DDPOConfig
from diffusion_rl.config.trainers.dpo import DPOConfig
from diffusion_rl.config.trainers.nft import NFTConfig
from diffusion_rl.config.trainers.reward_backprop import RewardBackpropConfig
from diffusion_rl.config.trainers.sft import SFTConfig
from diffusion_rl.config.trainers.textual_inversion import TextualInversionConfig

TrainerConfig = Annotated[
    Annotated[DDPOConfig, Tag("ddpo")]
    | Annotated[BranchConfig, Tag("branch")]
    | Annotated[RewardBackpropConfig, Tag("reward_backprop")]
    | Annotated[NFTConfig, Tag("nft")]
    | Annotated[DPOConfig, Tag("dpo")]
    | Annotated[SFTConfig, Tag("sft")]
    | Annotated[TextualInversionConfig, Tag("textual_inversion")]
    | Annotated[CustomTrainerConfig, Tag(PLUGIN)],
    by_type(),
]
