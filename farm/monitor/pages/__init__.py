"""The HTTP request handlers, in one module per page."""
