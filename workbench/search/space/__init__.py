"""What can be tried: knobs, their choices, and the configurations that they make."""
