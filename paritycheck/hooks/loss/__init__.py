"""Follow a run through its loss, its gradients and its updates."""
