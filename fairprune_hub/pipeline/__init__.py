"""The jobs behind every command: the only orchestration."""
