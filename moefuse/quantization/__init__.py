"""Quantise a model's experts, hold them in its modules, and save and load them."""
