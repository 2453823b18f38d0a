"""What made a checkpoint: surgery.json and the model card."""
