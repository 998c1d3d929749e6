"""The ways into a graph. Each maps another library's names onto the graph builder."""
