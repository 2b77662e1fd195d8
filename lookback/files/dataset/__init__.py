"""Episodes in a folder: append-only `.npy` files for the leaves, and an SQLite index. Start at `dataset`.

These modules share three words. A *piece* is a run of rows in the files. An *entry* says what an episode is at one
time: its pieces, its metadata and its state. A *version* is what one write left. See docs/formats/dataset-format.md.
"""
