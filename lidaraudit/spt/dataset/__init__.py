"""Finds the files that SPT would read: its folder layout, splits, hash folders and sub-tile names."""
