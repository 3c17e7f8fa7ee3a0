"""Epochs, runs, cases and risk."""
