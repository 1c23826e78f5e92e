"""Statistics of confidences and grades. Nothing here needs a model."""
