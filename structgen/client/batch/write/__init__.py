"""The output file of a job."""
