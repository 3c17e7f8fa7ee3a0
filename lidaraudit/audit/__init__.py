"""Turns a command's settings into an audit: what runs, and which of its findings count."""
