"""The functions that users call, and the runner behind them."""
