"""Replays a run's epochs, counts the batches that fail, and saves them as cases."""
