"""What is published: the model card, the record without local paths, and the upload."""
