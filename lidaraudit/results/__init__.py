"""What each command found, as plain values that need no torch. The reports are made from these."""
