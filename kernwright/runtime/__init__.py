"""Back ends, the executor, the binary cache, the tuning database, and the choice of a variant."""
