"""The chance that a training run crashes, by calculation and by steered trials. docs/risk.md derives it."""
