"""The metering proxy, which takes other processes' requests to the gate. It loads on first use."""

import threading

# Held while the proxy has the limit on open files raised. Hold it to start a process, which would
# inherit that limit.
open_files_lock = threading.Lock()
