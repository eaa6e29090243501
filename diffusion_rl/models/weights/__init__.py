"""What training changes in a model: LoRA factors, added words and whole weights."""
