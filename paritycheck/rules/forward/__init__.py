"""Rules on what the model's modules compute."""
