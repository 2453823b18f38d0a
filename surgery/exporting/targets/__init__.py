"""The stock architectures that a bundled checkpoint can be rewritten as, one file each."""
