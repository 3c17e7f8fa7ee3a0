"""Searches for partition settings that suit a dataset. docs/tuning.md describes the method."""
