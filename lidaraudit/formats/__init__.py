"""The files that users bring: LAS tiles and HDF5 clouds."""
