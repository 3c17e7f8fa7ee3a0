"""A stand-in for SPT's hierarchy. It has no more than the links between levels."""

from types import SimpleNamespace as Data

KEEPS_LINKS = True


def Cluster(parents, children, dense):
    return parents, children


class NAG:
    def __init__(self, levels):
        self.levels = levels

    def __getitem__(self, level):
        return self.levels[level]

    def select(self, level, nodes):
        levels = [Data(**vars(each)) for each in self.levels]
        if not KEEPS_LINKS:
            levels[-1].sub = None
        return NAG(levels)
