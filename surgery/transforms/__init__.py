"""Convert one layer's attention to a shape. Each kind has a file, which imports torch when it is used."""
