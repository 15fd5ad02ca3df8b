"""What is measured of an NFT run: how its latents were noised, and whose weights sampled them."""
