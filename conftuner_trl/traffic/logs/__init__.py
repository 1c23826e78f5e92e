"""Read logs as vendors and tracing tools export them. The core calls this through `wings.log_reader`."""
