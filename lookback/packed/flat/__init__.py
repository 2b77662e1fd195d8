"""Episodes from columns with a row per step, as offline data comes. All rules for that are here; start at `plan`.

A layout in `sources` only finds a file's `Table`s. `names` says which column means what, `cells` what a value is, and
`boundaries` where episodes end. `others` sorts the remaining columns, `doubts` refuses what looks misread, and
`plan` puts it all together.
"""
