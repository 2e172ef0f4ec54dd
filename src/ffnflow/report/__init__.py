"""The HTML report, summary.json and the CSV tables."""
