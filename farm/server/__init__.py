"""The server process: its listeners, the background loop and the blob store."""
