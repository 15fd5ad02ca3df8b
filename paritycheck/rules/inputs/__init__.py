"""Rules on the model's inputs."""
