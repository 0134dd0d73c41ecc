"""Match regions of a graph, verify them, plan them, and rewrite the graph."""
