"""Describes the rows of a forward pass as int32 arrays, which are all that the kernels know about them.

Each kind of operation reads a *section*, which the host plans from the rows. Its arrays are padded to one of a few
sizes, so that a CUDA graph that was captured for one pass can replay many others.
"""
