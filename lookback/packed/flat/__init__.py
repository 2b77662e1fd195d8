"""Episodes from flat columns with a row per step, as offline data comes. Start at `contents`."""
