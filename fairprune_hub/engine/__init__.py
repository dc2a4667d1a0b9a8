"""The one place where a model is loaded and run."""
