"""`farm monitor`: Flower, extended with pages, task rows and metrics that are read through the client."""
