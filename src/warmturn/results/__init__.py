"""What a run measured: one record per request, a summary, and a report that compares runs."""
