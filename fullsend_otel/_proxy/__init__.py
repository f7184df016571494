"""The metering proxy: a door to the gate for other processes. It loads only when used."""
