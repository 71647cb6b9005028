"""SQLite files: the schema, reading and writing. Imports no torch."""
