"""Transfer from the Hub. Knows folders, not the classes that read them."""
