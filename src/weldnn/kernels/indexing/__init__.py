"""Reading and writing at other positions."""
