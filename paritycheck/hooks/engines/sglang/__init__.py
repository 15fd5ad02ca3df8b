"""sglang's diffusion engine."""
