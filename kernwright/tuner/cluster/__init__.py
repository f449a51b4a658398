"""Tuning on other machines' devices."""
