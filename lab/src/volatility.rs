//! Volatility 3, as an oracle and a baseline.
