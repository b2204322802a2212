"""Documents out of any source.

`sources` finds a task's files, and `formats` picks a parser for each, which yields the requested cells as the file
holds them. A `DocReader` (`base.py`) turns those cells into a `Doc`. There is one for each sort of annotation.
"""
