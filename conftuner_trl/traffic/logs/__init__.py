"""Read logs as vendors and tracing tools export them. `data.log_reader` says when the core calls this."""
