"""Whole models: `accelerate`, `from_pretrained`, and the calls that a model makes."""

from . import stored_pickles

stored_pickles.add_former_modules()
