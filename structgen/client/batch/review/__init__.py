"""`structgen review`: a page on which a person checks and corrects the records of a job."""
