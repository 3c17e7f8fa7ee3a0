"""Find the LiDAR tile that would crash Superpoint Transformer training, before you train."""

__version__ = "0.1.0"
