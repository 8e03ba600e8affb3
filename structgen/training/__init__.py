"""`structgen tune`: from labelled documents to a LoRA adapter, trained under the grammar that extraction will use."""
