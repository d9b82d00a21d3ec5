"""Keys, values and other state outside an engine: the export format, peers and the disk."""
