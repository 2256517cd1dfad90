"""Saving and loading the state. docs/checkpoints.md describes the format."""
