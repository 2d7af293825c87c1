"""OpenAI's request and reply types, and the calls behind them."""
