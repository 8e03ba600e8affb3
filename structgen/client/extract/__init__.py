"""From one document to one record. The flows here do no I/O."""
