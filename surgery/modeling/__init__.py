"""The family table and our attention modules.

These files are copied into checkpoints that no stock architecture can hold, so they import only the
standard library, torch, transformers and each other.
"""
