"""What users take away: weights in the stock libraries' formats, and a model card."""
