"""The trainer's one input: a reply as tokens, with a label for each confidence, a group, a task and a label source."""
