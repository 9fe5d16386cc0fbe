"""Tables, figures and the report of stored results. Nothing here loads torch."""
