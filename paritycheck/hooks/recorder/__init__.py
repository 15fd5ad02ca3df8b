"""Discovery, and the wrappers that record calls and updates."""
