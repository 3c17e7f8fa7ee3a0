"""Runs the command line, for `python -m lidaraudit`."""

from lidaraudit.cli import main

if __name__ == "__main__":
    main()
