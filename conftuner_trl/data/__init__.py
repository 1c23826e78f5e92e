"""Questions, from files, Hub datasets and named tasks."""
