"""The verifier, which rates each sentence of another model's reply against its sources."""
