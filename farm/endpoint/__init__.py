"""The URL of a farm's Redis server, and the TLS and Celery settings derived from it."""
