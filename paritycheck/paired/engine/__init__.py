"""The paired run's rollout engine."""
