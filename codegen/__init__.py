"""Plans to source text. `kernels/` holds the hand-written bodies that the text is built from."""
