"""Runs a chain on one batch's real tensors. Importing these modules imports torch_geometric."""
