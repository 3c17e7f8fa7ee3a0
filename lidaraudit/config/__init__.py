"""The training config, and the settings of the tool itself, as typed and frozen values."""
