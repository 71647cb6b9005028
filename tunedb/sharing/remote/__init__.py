"""A shared store: immutable objects that any number of machines add to and read, with no server and no lock."""
