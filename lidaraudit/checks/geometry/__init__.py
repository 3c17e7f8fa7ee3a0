"""Spatial measurements over every point of a tile, in bounded memory."""
