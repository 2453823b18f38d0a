"""The uptrain stage: one training loop for any converted model."""
