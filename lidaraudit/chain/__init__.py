"""SPT's on-device transforms, run on many batches at once."""
