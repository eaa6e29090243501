"""The model families behind one interface, with their sampler, adapters and tokens."""
