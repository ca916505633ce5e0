"""What operators and routes have in common."""
