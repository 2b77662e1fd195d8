"""The index rules, and `InfiniteLookbackBuffer` over a store.

Start at `buffer`. A read is `indexing`, from indices to positions, and then `reading`, from positions to data.
"""
