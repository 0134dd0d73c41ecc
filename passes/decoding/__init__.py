"""Finding sampling and verification in a graph, and putting steps of decoding in their place."""
