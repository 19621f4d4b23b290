"""Describes the rows of a forward pass as int32 arrays, which are all that the kernels know about them.

These *plans* are computed on the device, inside the pass's graph. Their sizes follow from the shapes of `RowArrays`.
"""
