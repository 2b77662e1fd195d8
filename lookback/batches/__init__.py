"""The one reader: stacks, transitions and sequences, written once for every `Source` of steps. Start at `source`."""
