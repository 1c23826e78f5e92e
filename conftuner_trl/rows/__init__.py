"""The trainer's one input: a reply as tokens, with a label for each slot, its group, its task and its origin."""
