"""Episodes in a folder: an append-only `.npy` file per leaf, and an SQLite index. Start at `dataset`."""
