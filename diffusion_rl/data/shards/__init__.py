"""Data sets that are streamed from WebDataset shards."""
