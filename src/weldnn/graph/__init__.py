"""The typed graph, its operators and the builder."""
