"""Recipes: their keys, their checks and their files."""
