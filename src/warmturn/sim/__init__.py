"""The real scheduler, cache, router and session driver, against a virtual clock."""
