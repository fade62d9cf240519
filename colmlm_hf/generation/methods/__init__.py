"""Methods: when a query is complete, what its vector is, and what to splice. One file each."""
