"""What the trainer's losses and updates did."""
