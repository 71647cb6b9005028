"""Switching a whole model to the tuned ops."""
