"""The paired run's FSDP2 trainer."""
