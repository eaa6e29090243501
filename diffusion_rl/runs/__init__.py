"""The run folder: its ledger, checkpoints, exports and report, and how a run is resumed."""
