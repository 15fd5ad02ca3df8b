"""Capture: process start-up, discovery and the recorder."""

__all__: list[str] = []
