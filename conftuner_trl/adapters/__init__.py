"""The variants of adapter that can be trained, and how each rates a reply."""
