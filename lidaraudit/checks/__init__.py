"""The checks of `scan`, and the measurements behind them."""
