"""SPT's preprocessing as far as the skeleton. docs/partition.md describes it.

`recipe`, `cache` and `runner` load without numpy, so that a run that only reads its cache is quick.
"""
