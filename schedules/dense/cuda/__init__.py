"""Dense layers on a GPU."""
