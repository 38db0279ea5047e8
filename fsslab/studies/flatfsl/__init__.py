"""The findings of the FlatFSL paper."""
