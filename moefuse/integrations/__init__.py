"""Other libraries, each imported only for a model that uses it."""
