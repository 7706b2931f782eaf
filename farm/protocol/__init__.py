"""The requests that a client sends to the service, and their responses, in one module per family."""
