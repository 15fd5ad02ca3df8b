"""The rollout engines, each behind the Engine protocol."""
