"""Rules on the samples and the ratio in the trainer's loss."""
