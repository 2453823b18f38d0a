"""The convert stage, with its planning and cost estimates, and inspect."""
