"""What is kept on disk or in a database."""
