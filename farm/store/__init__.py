"""The only code that knows Redis keys. `schema/` declares the data, and the scripts in `lua/` change it."""
