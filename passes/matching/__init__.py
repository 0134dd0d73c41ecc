"""Find the experts of a layer in a graph, prove what they compute, and replace them."""
