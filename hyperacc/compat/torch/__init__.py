"""torch's private names, by subject."""
