"""Batches run through the user's own SPT, in their own interpreter. The only mode that runs their code."""
