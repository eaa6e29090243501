"""One file a model family. `models.loading` lists them."""
