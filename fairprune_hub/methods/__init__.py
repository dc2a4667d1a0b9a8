"""Ways to score neurons and to choose which ones to zero."""
