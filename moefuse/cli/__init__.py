"""The `moefuse` command."""
