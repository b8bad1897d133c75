"""Top-k, NMS and regions of interest."""
