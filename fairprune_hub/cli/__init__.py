"""The `fairprune` command: parses and prints."""
