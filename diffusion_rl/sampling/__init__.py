"""Drawing samples: guided predictions, sampler steps and whole images."""
