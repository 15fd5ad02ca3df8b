"""Judge what lies past the DiT: the ratio, the direction of the step, the gradients and the updates."""
