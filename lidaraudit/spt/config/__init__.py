"""Reads SPT's Hydra config into plain values, without running any of its code."""
