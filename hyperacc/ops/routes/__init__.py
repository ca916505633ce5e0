"""Other ways to compute torch's own layers on CPU, used only where they measure faster."""
