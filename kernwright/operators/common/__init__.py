"""Arguments and geometry that several operators share."""
