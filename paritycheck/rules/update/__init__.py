"""Rules on gradients and the optimizer's updates."""
