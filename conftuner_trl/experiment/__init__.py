"""From a recipe to its data, its models and their evaluation."""
