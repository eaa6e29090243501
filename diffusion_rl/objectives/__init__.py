"""The parts that trainers share: prompts, rollouts, advantages, noising and copies of the weights."""
