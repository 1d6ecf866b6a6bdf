"""What the plug-ins share, whichever engine they run in."""
