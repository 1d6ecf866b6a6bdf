"""What the front ends call: one set of operations, on a local database or on a server."""
