"""An audit as text, JSON, JUnit XML, GitHub annotations or HTML.

`parts/` decides what is said, once. The modules beside it decide how each format says it.
"""
