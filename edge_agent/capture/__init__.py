"""Frame sources: cameras, videos and image directories."""
