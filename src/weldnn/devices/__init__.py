"""`cpu`, `interpret` and `cuda` behind one interface: a concrete graph becomes something that runs."""
