"""vLLM-Omni, the engine of verl-omni."""
