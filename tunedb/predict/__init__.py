"""One model of how fast each candidate is on a problem that was not timed, for serving and for search."""
