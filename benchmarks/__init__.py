"""spanbench's speed targets, each beside its baseline. Run them with `make bench`."""
