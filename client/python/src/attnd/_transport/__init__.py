"""Finds servers and carries calls to them, with deadlines, retries and credentials."""
