"""Negative-aware fine-tuning (NFT) trains on finished samples with new noise, so no row has a partner by its latent."""
