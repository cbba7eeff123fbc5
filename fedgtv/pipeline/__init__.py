"""What the coordinator does in a run: choose the graph and alpha, solve, cluster and score."""
