"""Makes the output of `report` and `show`. It reads runs, and never writes to them."""
