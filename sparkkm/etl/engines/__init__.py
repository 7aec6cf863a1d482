"""The two engines that run a job's tasks: in this process, or on Spark."""
