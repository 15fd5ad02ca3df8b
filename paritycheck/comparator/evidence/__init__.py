"""Stage 4: what a cause may ask about: values, weights, settings and log-probs."""
