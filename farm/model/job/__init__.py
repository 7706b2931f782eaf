"""Job specifications, submit options and scheduling options."""
