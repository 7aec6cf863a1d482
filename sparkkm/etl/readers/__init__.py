"""Reading a job's INPUT. Every row is read, or the job fails with an error that names the cause."""
