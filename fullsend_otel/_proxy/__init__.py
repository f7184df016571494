"""The metering proxy, which takes other processes' requests to the gate. It loads on first use."""
