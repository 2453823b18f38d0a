"""The conversions, one file each. Planning needs no torch; `apply` imports it."""
