"""Many episodes end to end, in one store per field. Start at `steps`; `conversion` leads in and out."""
