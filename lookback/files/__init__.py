"""Checkpoints: values into one `.npz` file and back, with no pickle."""
