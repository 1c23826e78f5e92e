"""What a run leaves behind: its folder, the adapter's metadata, the report, and the upload to the Hub."""
