"""The model card, licence duties and the push to the Hub."""
