"""The input files of a job."""
