"""The replay engine: it follows which nodes and edges a chain keeps, for many batches at once.

It works on skeletons: the positions, links and edges of the superpoints, without any feature.
"""

MASK = "is_val"
"""The key of level 0 that marks validation voxels. It divides a cloud into two *sides*: marked, and not marked."""
