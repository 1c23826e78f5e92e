"""A whole job, as a recipe describes it: its settings, its sets of questions, and its stages. Start with `stages`."""
