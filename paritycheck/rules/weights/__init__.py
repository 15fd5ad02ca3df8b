"""Rules on weights and adapters."""
