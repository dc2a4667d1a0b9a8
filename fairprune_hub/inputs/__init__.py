"""The text that is fed to a model: pairs, corpus items and neutral passages."""
