"""Chooses and writes repairs: pruned clouds for `fix`, cut tiles for `retile`, and the remedies for a risk."""
