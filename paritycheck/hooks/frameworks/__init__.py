"""Trainers' step functions."""
