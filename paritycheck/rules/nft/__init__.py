"""Rules for negative-aware fine-tuning (NFT)."""
