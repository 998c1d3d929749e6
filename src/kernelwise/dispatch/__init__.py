"""What happens when a call is not in the native call cache."""
