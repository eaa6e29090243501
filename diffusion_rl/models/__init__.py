"""The model families behind one interface, with their adapters, tokens and exports."""
