"""Run the trainer's model again, forced to each side's captured values. This folder needs torch."""
