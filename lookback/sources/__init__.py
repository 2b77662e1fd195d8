"""Whatever holds episodes, as a source to copy them from. Start at `convert`."""
