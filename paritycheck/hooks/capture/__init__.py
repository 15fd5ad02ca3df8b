"""The one object that owns a process's capture."""
