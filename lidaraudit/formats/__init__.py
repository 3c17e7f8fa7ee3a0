"""Read and write the files that users bring: raw tiles and HDF5 clouds."""
