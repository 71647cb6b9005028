"""The words that every layer uses, as types; GPU names; settings. Imports no torch."""
