"""The rules, one file each. `registry.py` finds them."""
