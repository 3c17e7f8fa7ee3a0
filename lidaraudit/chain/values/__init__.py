"""The steps that change values, on the real tensors of one batch. Importing them imports torch_geometric."""
