"""Finding and erasing every copy of a subject's fact, and keeping it out afterwards."""
