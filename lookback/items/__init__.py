"""What one item is: its values and dtypes, its space, and the way to its leaves and back.

Start at `layout`. `steps` checks a whole step where it enters.
"""
