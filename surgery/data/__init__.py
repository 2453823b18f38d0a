"""From files to sequences of tokens."""
