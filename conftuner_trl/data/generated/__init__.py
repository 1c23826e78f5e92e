"""Questions and requests that are built in, so that they need no download."""
