"""The index rules, and `InfiniteLookbackBuffer` over a store.

Start at `buffer`. A read goes through `indices`, from indices to positions, and then `store`, from positions to items.
"""
