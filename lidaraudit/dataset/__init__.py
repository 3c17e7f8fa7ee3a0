"""The files of a dataset: splits, hashes and sub-tile names."""
