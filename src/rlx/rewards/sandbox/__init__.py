"""Runs untrusted programs, confined by what the kernel offers an ordinary user."""
