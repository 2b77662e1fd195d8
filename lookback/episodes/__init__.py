"""Episodes: a buffer per field, kept in step. Start at `single`."""
