"""runc's command line, the bundle, and the one applier of Edits to its spec, with its undo."""
