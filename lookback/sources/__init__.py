"""Other tools' files, in and out. Start at `source`.

A *layout* is a module that finds the tables in one kind of file. The rules for reading them are in `packed.flat`.
"""
