"""Send an output to the Hub."""
