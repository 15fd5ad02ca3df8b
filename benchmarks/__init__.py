"""paritycheck beside sglang's tools: `python -m benchmarks`."""
