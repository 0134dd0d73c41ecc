"""The registered operator, and what it needs to choose, load and launch kernels."""
