"""The JSON that the command line, HTTP and the client share."""
