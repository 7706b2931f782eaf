"""Content digests, which identify stored blobs and pickled functions."""

import hashlib


def compute_digest(content: bytes) -> str:
    """Return the digest under which `content` is stored."""
    return hashlib.blake2b(content, digest_size=16).hexdigest()
