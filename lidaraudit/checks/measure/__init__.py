"""Measure the facts of one file. Only workers and `retile` import this package, since it needs numpy."""
