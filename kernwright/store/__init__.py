"""What is kept on disk: the tuning database, the binary cache and the shipped winners."""
