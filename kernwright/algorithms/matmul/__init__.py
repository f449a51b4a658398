"""The algorithms that matrix products and convolutions share."""
