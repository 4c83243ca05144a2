"""Strategies: what clients do in a round, how their updates combine, and the server's step."""
