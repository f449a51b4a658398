"""The tuning records for people and for other programs: summaries, exchange formats, and the HTML page."""
