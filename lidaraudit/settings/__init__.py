"""The tool's own options, as flags, as keys of `lidaraudit.toml` and as keywords of the API."""
