"""Batch jobs: a file of rows in, one result a row out, in order, and safe to kill."""
