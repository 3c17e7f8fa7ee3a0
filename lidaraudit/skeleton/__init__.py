"""The replay engine: it follows which nodes and edges a chain keeps, for many batches at once.

It works on skeletons: the positions, links and edges of the superpoints, without any feature.
"""
