"""Which campaign and creative answer a request."""
