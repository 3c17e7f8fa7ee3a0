"""Turns an audit into text, JSON, JUnit XML, GitHub annotations or HTML.

`parts/` decides what is said, once, in the blocks of `document.py`. The other modules decide how each format says it.
"""
