"""What the user asked for: the settings of each stage, and recipes."""
