"""What an edit did: measurements, their intervals and the verdict."""
