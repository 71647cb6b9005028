"""`tunedb.autotune`: the database, behind the interface of `triton.autotune`."""
