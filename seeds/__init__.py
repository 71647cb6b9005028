"""Prebuilt databases, one per GPU. tunedb finds them through the `tunedb.databases` entry point."""
