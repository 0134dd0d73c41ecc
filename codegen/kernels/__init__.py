"""Kernel bodies, as ordinary Triton.

A generated file is a concatenation of the definitions that it reaches. So every top-level name
here is unique, and these modules import only what `codegen/library.py` puts in the header.
"""
