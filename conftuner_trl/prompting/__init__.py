"""What the model is asked and how its reply is read: prompts, scales, tokens and parsing."""
