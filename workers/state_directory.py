"""Detecting that a node's state directory was deleted, as with `rm -r $FARM_HOME`."""

from workers.node import Node


def is_directory_deleted(node: Node) -> bool:
    """Return True if `node.directory` is gone, or belongs to a node that was created at its path since."""
    try:
        return (node.directory / "instance").read_text() != node.registration.instance
    except OSError as error:
        return isinstance(error, FileNotFoundError)
