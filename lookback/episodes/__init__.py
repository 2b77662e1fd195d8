"""Episodes: one buffer per field, for one agent or several."""
