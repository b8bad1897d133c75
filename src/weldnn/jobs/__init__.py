"""Files and folders to records, in one process or on Ray."""
