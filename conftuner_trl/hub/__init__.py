"""A saved model: its files and card, uploading and exporting it, and `ConfidentModel`, which uses it."""
