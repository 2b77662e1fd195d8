"""Many episodes end to end, in one store per field. Start at `steps`; `packing` and `unpacking` lead in and out."""
