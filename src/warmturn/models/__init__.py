"""One file per architecture, written once against `Ops`."""
