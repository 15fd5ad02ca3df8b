"""Rules on the denoising step that follows the model."""
