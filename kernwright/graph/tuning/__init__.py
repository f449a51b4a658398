"""Tunes a network as a whole: candidates are proved right in worker processes, and timed in their place in a run."""
