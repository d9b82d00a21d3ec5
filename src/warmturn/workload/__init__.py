"""Request traces: reading, measuring and making them, and deciding when each turn is sent."""
