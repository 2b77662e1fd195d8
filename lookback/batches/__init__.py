"""The one reader: every kind of batch, written once for any `Source` of steps. Start at `source`."""
