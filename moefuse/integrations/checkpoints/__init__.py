"""Load quantised checkpoints that other tools wrote, and keep their experts packed."""
