"""Ways to compute that operators share."""
