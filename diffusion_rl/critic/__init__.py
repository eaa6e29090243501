"""Learning a taste from scored pictures, and guiding a model by it with no training."""
