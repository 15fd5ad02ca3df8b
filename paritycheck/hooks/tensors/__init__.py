"""Digests and values, on the host and on a device."""
