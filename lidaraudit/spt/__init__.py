"""All that lidaraudit knows about Superpoint Transformer: its config, datasets, transforms and batching."""
