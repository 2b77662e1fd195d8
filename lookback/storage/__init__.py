"""Rows of leaves. Start at `store`, the interface that every reader and writer uses."""
