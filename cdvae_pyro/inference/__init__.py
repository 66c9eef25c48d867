"""The weighted ELBO, its weights and schedules, and the one training loop."""
