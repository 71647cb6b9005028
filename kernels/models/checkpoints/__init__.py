"""Reading and writing quantised models, with the loader of `transformers`."""
