"""Trees of tensors, and the memory behind them. Nothing here knows of a state or a round."""
