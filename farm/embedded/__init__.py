"""The embedded farm that `farm up` runs, and the commands that start nodes on this machine."""
