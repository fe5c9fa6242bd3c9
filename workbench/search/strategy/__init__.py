"""What to try next: the samplers, and the models that guide them."""
