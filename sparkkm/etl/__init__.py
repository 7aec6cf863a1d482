"""The `sparkkm` command: configuration, input readers, jobs, quality gates and publishing."""
