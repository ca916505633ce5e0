"""What the host and its devices offer."""
